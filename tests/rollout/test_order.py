"""Tasks whose prompts start alike are sampled together, and nothing that a user reads shows it."""

import itertools
import re
from collections import Counter

from rollmill.core.config import parse_config
from rollmill.core.task import Task
from rollmill.rollout.order import with_places
from support.project import Project, served
from support.scripted_server import ScriptedServer

OWN = """
import rollmill
class Own(rollmill.Environment):
    inputs = ("document", "question")
    def score(self, task, answer):
        return answer == task.target["answer"]
"""


def reading(folder, server, documents, template="{{ document }}\n{{ question }}", **settings):
    """A question for each letter of `documents`, which names the long text that it is about."""
    folder.mkdir()
    (folder / "own.py").write_text(OWN)
    (folder / "ask.jinja").write_text(template)
    stage = {"name": "ask", "model": "m", "prompt": "ask.jinja", "environment": "own", "k": 2}
    project = Project(folder, train=0, models={"m": served(server, concurrency=1)}, stages=[stage])
    project.settings |= {
        "data": [{"split": "train", "path": "train.jsonl", "environment": "own"}],
        "environments": {"own": {"class": "own.py:Own"}},
        "pairs": [{"name": "ask", "stage": "ask"}],
    } | settings
    write(project, documents)
    return project


def write(project, documents):
    project.write_questions(
        "train",
        (
            {"task_id": f"{name}{n}", "document": f"Text {name}. " * 80, "question": f"{n}?", "answer": "0"}
            for n, name in enumerate(documents)
        ),
    )


def parity(model, prompt, seed):
    return str(seed % 2)


def documents_asked(server):
    return "".join(re.search(r"Text (\w)", body["prompt"])[1] for body in server.requests)


def test_a_shared_document_is_sampled_in_one_go_and_exports_keep_the_order_of_the_file(tmp_path):
    files = ("export/round0/pairs/ask.jsonl", "round0/train/trajectories.jsonl")
    with ScriptedServer(parity) as server:
        project = reading(tmp_path / "run", server, "bacabcbca", "{{ question }}\n{{ document }}")
        project.run("pairs")
        assert documents_asked(server) == "bacabcbca"  # these prompts share nothing

        server.requests.clear()
        (project.folder / "ask.jinja").write_text("{{ document }}\n{{ question }}")
        project.run("pairs")
        assert documents_asked(server) == "bbbaaaccc"
        whole = [project.lines(name) for name in files]
        for rows in whole:
            assert [row["task_id"] for row in rows] == [f"{name}{n}" for n, name in enumerate("bacabcbca")]

        server.requests.clear()
        write(project, "bacabcbcabac")
        project.settings["shards"] = 3
        project.run("pairs")
        assert sorted(documents_asked(server)) == ["a", "b", "c"]
        assert [project.lines(name)[:9] for name in files] == whole
        for shard in range(3):
            ids = project.table(f"round0/train/stages/ask/prompts/{shard}")["task_id"]
            assert len(ids) == 4 and len({each[0] for each in ids}) == 1


def test_the_summary_gives_the_share_that_the_server_had_cached(tmp_path):
    """Each prompt has 176 tokens. A rerun takes its rows from our cache, and keeps their figures."""
    seen = Counter()

    def cached(prompt):
        seen[document := re.search(r"Text \w", prompt)[0]] += 1
        return 132 if seen[document] > 1 else None

    with ScriptedServer(parity, cached=cached) as server:
        project = reading(tmp_path / "run", server, "abab", "{{ document }}{{ question.ljust(12) }}")
        project.run("pairs")
        said = project.run("all", "--forcerun", "generate").stdout
    (stage,) = project.summary()["trees"][0]["stages"]
    assert (len(server.requests), stage["prompt_tokens"], stage["cached_share"]) == (4, 8 * 176, 0.375)
    for text in (said, (project.results / "report.html").read_text(encoding="utf-8")):
        assert "the server had cached: ask 37.5%" in text


def placed(folder, texts, families=None):
    (template := folder / "ask.jinja").write_text("{{ question }}")
    model = {"engine": "server", "url": "http://127.0.0.1:1", "served_name": "m", "chat_format": "qwen"}
    stage = {"model": "m", "prompt": str(template)}
    config = parse_config(
        {
            "data": [{"split": "train", "path": str(template)}],
            "models": {"m": model | {"revision": "1"}},
            "stages": [stage | {"name": name, "families": [name]} for name in ("cheap", "costly")],
        }
    )
    tasks = [
        Task(task_id=str(n), environment="sql", family=family, inputs_json=f'{{"question": "{text}"}}')
        for n, (text, family) in enumerate(zip(texts, families or itertools.repeat("cheap"), strict=False))
    ]
    return list(with_places(config, tasks))


def test_documents_are_joined_below_each_system_prompt_and_a_few_shared_words_move_nothing(tmp_path):
    names = ["Xa", "Ya", "Xb", "Yb", "Xa", "Ya", "Xb", "Xa"]
    texts = [system * 3000 + document * 400 + str(n) for n, (system, document) in enumerate(names)]
    texts += [f"{['What', 'How'][n % 2] * 30} {n}{'.' * 300}" for n in range(4)]
    order = sorted(placed(tmp_path, texts), key=lambda task: task.sampling_order)
    assert [int(task.task_id) for task in order] == [0, 4, 7, 2, 6, 1, 5, 3, 8, 9, 10, 11]


def test_shards_stay_even_in_number_and_in_kind(tmp_path):
    """A huge document, small ones, unrelated questions from easy to hard, and a few costly tasks."""
    kinds = ["huge"] * 600 + [f"small{n % 20}" for n in range(200)] + ["easy"] * 200 + ["hard"] * 200
    texts = [f"{n}" if kind in ("easy", "hard") else f"{kind} " * 99 + f"{n}" for n, kind in enumerate(kinds)]
    tasks = placed(tmp_path, texts + ["x" * 500] * 8, ["cheap"] * len(texts) + ["costly"] * 8)
    shards = [int(task.shard_place * 4) for task in tasks]
    assert Counter(shards[:-8]) == dict.fromkeys(range(4), 300)
    assert Counter(shards[-8:]) == dict.fromkeys(range(4), 2)
    held = Counter(zip(kinds, shards, strict=False))
    assert sum(kind.startswith("small") for kind, _ in held) <= 20 + 3
    assert all(abs(held["easy", shard] - held["hard", shard]) < 50 for shard in range(4))
