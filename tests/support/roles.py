"""Four roles to train online, each with a good and a bad way to play it, and a scripted policy."""

import asyncio
import itertools
import json
import shutil

from rollmill import Online
from support.chats import renderer_of
from support.project import CHECKOUT, Project, served
from support.repositories import BUGGY, FIX, TEST, UNITTEST, fenced, write_files
from support.tiny_model import CHATML, EOS, make_tiny_model

RIGHT, WRONG = (f"```sql\nSELECT price FROM item WHERE id = {number}\n```" for number in (1, 2))
HELPFUL, IDLE = "Use id 1.", "Hm."
CALL = '<tool_call>{"name": "price", "arguments": {"item": "gear"}}</tool_call>'
# By role: the replies of an episode that earns 1, and of one that earns 0.
SCRIPTS = {
    "explorer": (
        ["```sql\nSELECT name FROM item\n```", f"Final SQL query:\n{RIGHT}"],
        [f"Final SQL query:\n{WRONG}"],
    ),
    "agent": ([fenced(FIX), fenced("submit")], [fenced("ls"), fenced("submit")]),
    "clerk": ([CALL, "17"], ["No: 5"]),
    "validator": ([HELPFUL], [IDLE]),
}
OBSERVED = {"explorer": "belt", "agent": "calc.py", "clerk": "17 coins", "validator": ""}


def frozen(model, prompt, seed):
    """The planner is wrong in two ways, and the fixer is right only after a helpful review."""
    if model == "planner":
        return WRONG.replace("2", str(2 + seed % 2))
    return RIGHT if HELPFUL in prompt else WRONG


def project_for(role, folder, server=None):
    """With one train task, and the role on the tiny model in `folder / "tiny"`."""
    project = Project(folder, train=1, models={"tiny": {"model": str(make_tiny_model(folder / "tiny"))}})
    own = {"name": role, "model": "tiny", "prompt": "ask.jinja", "k": 2, "max_tokens": 90}
    settings, ask = project.settings, "{{ question }}"
    settings["stages"] = [own]
    if role == "explorer":
        own["max_turns"] = 3
    elif role == "agent":
        write_files(folder / "calc", {"calc.py": BUGGY, "tests/test_calc.py": TEST})
        task = {"environment": "bash", "issue": "add subtracts", "repo": "calc", "test_command": UNITTEST}
        project.write_questions("train", [task])
        settings["data"], ask = [{"split": "train", "path": "train.jsonl"}], "{{ issue }}"
        own |= {"environment": "bash", "max_turns": 3}
    elif role == "clerk":
        shutil.copy(CHECKOUT / "examples/tools/shop.py", folder)
        project.write_questions("train", [{"question": "What does a gear cost?", "coins": 17}])
        settings["environments"] = {"shop": {"class": "shop.py:Shop"}}
        settings["data"] = [{"split": "train", "path": "train.jsonl", "environment": "shop"}]
        own |= {"environment": "shop", "max_turns": 3}
        opening = "{% if tools %}{{ tools }} <tool_call>\n{...}\n</tool_call>{% endif %}"
        (folder / "tiny/chat_template.jinja").write_text(opening + CHATML.partition("{% endif %}")[2])
    else:
        ask += " {{ draft.sql }}"
        settings["models"] |= {name: served(server, name) for name in ("planner", "fixer")}
        planner, fixer = (
            {"name": name, "model": name, "prompt": name, "k": 2} for name in ("planner", "fixer")
        )
        settings["stages"] = [planner, own | {"output": "critique"}, fixer]
    (folder / "ask.jinja").write_text(ask)
    return project


class Scripted:
    """Its samples follow the scripts in turn. It spells a reply letter by letter, as no tokenizer would."""

    def __init__(self, folder, *scripts, letters=True):
        self.renderer, self.asked, self._letters = renderer_of(folder), [], letters
        self._starts, self._scripts = itertools.cycle(scripts), scripts

    def spell(self, text):
        pieces = [*(text if self._letters else [text]), EOS]
        return [token for piece in pieces for token in self.renderer.encode(piece)]

    async def __call__(self, prompt_ids, sampling):
        self.asked.append(prompt_ids)
        prompt = self.renderer.decode(prompt_ids)
        turn = prompt.count("<|im_start|>assistant") - 1
        script = next(s for s in self._scripts if s[0][-12:] in prompt) if turn else next(self._starts)
        ids = self.spell(script[turn])
        return ids, [-0.5] * len(ids)


def group_of(online, policy, n=2, **more):
    return asyncio.run(online.group(online.task_ids[0], policy, n, **more))


def teach_both_ways(project, role):
    """Afterwards the tiny model follows either script, about equally often."""
    import torch
    from transformers import AutoModelForCausalLM

    folder = project.folder / "tiny"
    with Online(json.loads(json.dumps(project.settings)), role) as online:
        policy = Scripted(folder, *SCRIPTS[role], letters=False)
        rows = [row for _ in range(4 if role == "validator" else 1) for row in group_of(online, policy)]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(folder)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    sequences = {(tuple(row["token_ids"]), tuple(row["loss_mask"])) for row in rows}
    for step in range(200):
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - step / 200)
        for ids, mask in (torch.tensor(each) for each in sorted(sequences)):
            (model(ids[None], labels=ids.masked_fill(mask == 0, -100)[None]).loss * mask.sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
