"""CPU time of rendering against transformers, and how exporting grows with the tree.

python benchmarks/rendering.py
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.chats import TEMPLATES, smollm2_folder
from support.project import Project, question, served
from support.scripted_server import ScriptedServer

PROMPTS = 20_000
SCHEMA = "CREATE TABLE item (id INTEGER PRIMARY KEY, name TEXT, price REAL);\n" * 60
OURS = """
from rollmill.core.config.models import Model
from rollmill.prompts.renderer import Renderer
renderer = Renderer(Model(model=folder, chat_template=template), folder)
render, encode = renderer.render, renderer.encode
"""
THEIRS = """
from transformers import AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(folder, chat_template=open(template).read())
render = lambda messages: tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
encode = lambda text: tokenizer.encode(text, add_special_tokens=False)
"""
RENDER = """
import json, sys, time
folder, template, schema, count = sys.argv[1:]
{setup}
ids = encode(render([dict(role="user", content=schema)]))
ready = time.process_time()
for number in range(int(count)):
    render([dict(role="user", content=schema + str(number))])
print(json.dumps([ready, (time.process_time() - ready) / int(count), ids]))
"""
EXPORT = """
import json, re, time
from rollmill.core.config import load_config
from rollmill.core.plan import Plan
from rollmill.exports.write import write_exports
from rollmill.exports.write import write_rl_prompts
config = load_config("experiment.yaml")
started = time.process_time()
write_exports(config, Plan(config).train_trees[0])
write_rl_prompts(config)
peak = int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) // 1024
print(json.dumps([time.process_time() - started, peak]))
"""


def measured(program, *arguments, cwd=None):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return json.loads(subprocess.run(command, cwd=cwd, capture_output=True, check=True).stdout)


def rendering():
    arguments = smollm2_folder(), TEMPLATES / "qwen2_5.jinja", SCHEMA, PROMPTS
    ours, theirs = (measured(RENDER.format(setup=setup), *arguments) for setup in (OURS, THEIRS))
    assert ours[2] == theirs[2], "the two give different tokens"
    for label, position, scale in (("first prompt's ids, s", 0, 1), ("each further prompt, us", 1, 1e6)):
        mine, other = ours[position] * scale, theirs[position] * scale
        print(f"{label}: rollmill {mine:.2f}, transformers {other:.2f} ({other / mine:.1f}x)")


def exporting(tasks):
    def reply(model, prompt, seed):
        return f"{'Think. ' * 100}\n```sql\nSELECT price FROM item WHERE id = {1 + seed % 4}\n```"

    with tempfile.TemporaryDirectory() as folder, ScriptedServer(reply, keep_requests=False) as server:
        project = Project(
            folder,
            models={"m": served(server)},
            stages=[{"name": "planner", "model": "m", "prompt": "planner", "k": 4, "system": SCHEMA}],
            pairs=[{"name": "plans", "stage": "planner"}],
            exports={"sft": ["planner"], "kto": ["planner"], "tinker": True},
        )
        project.write_questions("train", (question(1) | {"question": f"Q{n}?"} for n in range(tasks)))
        project.grow()
        seconds, peak = measured(EXPORT, cwd=folder)
        written = sum(path.stat().st_size for path in project.results.glob("export/**/*.*")) >> 20
        print(f"{tasks:,} tasks: {written} MiB written in {seconds:.1f} CPU s, peak memory {peak} MiB")


if __name__ == "__main__":
    rendering()
    for size in (2_000, 8_000):
        exporting(size)
