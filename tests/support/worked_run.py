"""Small finished runs whose figures can be worked out on paper."""

import re
import shutil

from rollmill.core.config.training import Recipe
from rollmill.core.plan import Round
from rollmill.report.catalog import write_catalog
from rollmill.report.page import write_report
from rollmill.report.summary import write_summary
from support.project import Project, question, served
from support.scripted_server import ScriptedServer

MARKUP = '</script><img src=x onerror="document.title=1"> [bold red]x[/] \x1b[2J é'
RIGHT, ALSO_RIGHT = "SELECT price FROM item WHERE id = {}", "SELECT price + 0 FROM item WHERE id = {}"
WRONG, ALSO_WRONG = "SELECT name FROM item WHERE id = {}", "SELECT name || '' FROM item WHERE id = {}"
ERROR, NO_SQL = "SELECT cost FROM item WHERE id = {}", None
# Four samples have consecutive seeds, so each draft appears once.
DRAFTS = {
    1: [RIGHT, ALSO_RIGHT, WRONG, ERROR],
    2: [RIGHT, RIGHT, RIGHT, RIGHT],
    4: [RIGHT, WRONG, ALSO_WRONG, NO_SQL],
    5: [RIGHT, ALSO_RIGHT, ERROR, ERROR],
}


def fenced(sql, item):
    return f"{MARKUP}\n```sql\n{sql.format(item)}\n```" if sql else "I do not know."


def reply(model, prompt, seed):
    """The validator rejects only errors and `+ 0`. The fixer mends errors and breaks `+ 0`."""
    item = int(re.search(r"item (\d+) cost", prompt)[1])
    if model == "planner":
        return fenced(DRAFTS[item][seed % 4], item)
    if model == "fixer":
        return fenced(RIGHT if "cost FROM" in prompt else WRONG, item)
    if "SELECT" not in prompt:
        return "Hard to say."
    return f"Conclude: {'incorrect' if 'cost FROM' in prompt or '+ 0' in prompt else 'correct'}"


def finish(config):
    """Reports on tables that a test has changed, which Snakemake would make again."""
    write_catalog(config)
    write_summary(config)
    write_report(config)
    return config


def three_stages(folder):
    """Items 1 and 2 are in train. Dev holds a broken gold query, items 5 and 4, and one past the limit."""
    project = Project(folder, train=2, dev=2, shards=2, evaluation={"greedy": True})
    project.write_questions(
        "dev",
        [
            question(3) | {"sql": "SELECT price FROM missing"},
            question(5) | {"task_id": "five", "difficulty": "simple", "family": "prices"},
            question(4) | {"task_id": "four", "difficulty": "hard", "family": MARKUP},
            question(3) | {"question": "How much is a gear?"},
        ],
    )
    project.settings["data"][1]["limit"] = 3
    (project.folder / "review.jinja").write_text("{{ question }}\n{{ draft.sql }}")
    with ScriptedServer(reply) as server:
        project.settings["models"] = {
            name: served(server, name) for name in ("planner", "validator", "fixer")
        }
        project.settings["stages"] = [
            {"name": "planner", "model": "planner", "prompt": "planner", "k": 4},
            {"name": "validator", "model": "validator", "prompt": "review.jinja", "output": "critique"},
            {"name": "fixer", "model": "fixer", "prompt": "review.jinja", "k": 2}
            | {"when": "critique.verdict == 'incorrect'"},
        ]
        project.settings["pairs"] = [
            {"name": "indep", "stage": "planner", "max_per_group": 9},
            {"name": "collab", "stage": "planner", "signal": "value", "max_per_group": 9, "confidence": 0},
        ]
        return project, project.grow("all")


def planner_alone(folder, answer, questions, *, split="dev", stage=None, target="rollouts", **settings):
    """Grows one stage, whose replies are `answer(prompt, seed)`."""
    project = Project(folder, train=0, **settings)
    project.write_questions(split, questions)
    project.settings["data"] = [{"split": split, "path": f"{split}.jsonl", "databases": "databases"}]
    with ScriptedServer(lambda _, prompt, seed: answer(prompt, seed)) as server:
        project.settings["models"] = {"model": served(server)}
        project.settings["stages"] = [
            {"name": "planner", "model": "model", "prompt": "planner"} | (stage or {})
        ]
        return project, project.grow(target)


def rounds(folder, solved, *, tasks=40, paraphrases=1):
    """`solved` maps each round's name to the numbers that it gets right. A served model stands for each."""
    questions = [
        {"question": f"Say number {n}, way {way}.", "sql": f"SELECT {n}", "db_id": "shop"}
        for n in range(tasks)
        for way in range(paraphrases)
    ]
    for name, known in solved.items():

        def answer(prompt, seed, known=known):
            number = int(re.search(r"number (\d+)", prompt)[1])
            return f"SELECT {number if number in known else -1}"

        project, config = planner_alone(folder / name, answer, questions, evaluation={"sampled": False})
        shutil.copytree(project.results / "round0", folder / "results" / name)
        shutil.copy(project.results / "tasks.parquet", folder / "results")
    recipes, named = {"planner": Recipe(method="sft")}, list(map(Round.named, solved))
    changes = {
        "output": folder / "results",
        "rounds": 1 + max(each.index for each in named),
        "arms": {each.arm: recipes for each in named if each.arm},
        "train_seeds": tuple(sorted({each.seed for each in named} - {None})),
        "warm_start": recipes if "base" in solved else {},
    }
    return finish(config.model_copy(update=changes))
