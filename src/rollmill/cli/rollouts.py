"""`rollmill rollouts`: turns the flags of a MATS-style rollout driver into a configuration, and runs it."""

import shutil
import signal
import subprocess
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from rollmill.core.errors import InputError
from rollmill.core.progress import say
from rollmill.core.task import TRAIN_SPLIT

GRIFFITH_PROMPTS = "griffith-bigdata/bird_dev_prompts"
WORDING_WARNING = (
    "Warning: the built-in prompts' wording may differ from what your checkpoints were trained on. "
    "Write them out with `rollmill templates --mats prompts`, edit them, and pass `--prompt_dir prompts`."
)


def _flag(name: str, description: str, **limits: Any) -> Any:
    return typer.Option(f"--{name}", help=description, **limits)


def rollouts(
    input_file: Annotated[Path, _flag("input_file", "The questions.", exists=True, dir_okay=False)],
    output_file: Annotated[Path, _flag("output_file", "Where the trajectories go.", dir_okay=False)],
    planner_host: Annotated[str, _flag("planner_host", "Serves `planner`.")],
    validator_host: Annotated[str, _flag("validator_host", "Serves `validator`. Off if empty or none.")] = "",
    validator_sel_host: Annotated[str, _flag("validator_sel_host", "Serves `validator_sel`.")] = "",
    validator_cond_host: Annotated[str, _flag("validator_cond_host", "Serves `validator_cond`.")] = "",
    fixer_host: Annotated[str, _flag("fixer_host", "Serves `fixer`.")] = "",
    k: Annotated[int, _flag("K", "Plans a question.", min=1)] = 4,
    k_val: Annotated[int, _flag("K_val", "Critiques a plan.", min=1)] = 2,
    k_fix: Annotated[int, _flag("K_fix", "Fixes a critique.", min=1)] = 1,
    temperature: Annotated[float, _flag("temperature", "Of every stage.", min=0)] = 0.7,
    top_p: Annotated[float, _flag("top_p", "Of every stage.")] = 0.9,
    mixed_temp: Annotated[str, _flag("mixed_temp", "The planner's temperatures, such as 0.5,0.7,1.0.")] = "",
    seed: Annotated[int, _flag("seed", "Seeds sampling.")] = 100,
    max_questions: Annotated[int, _flag("max_questions", "Take the first N. 0 or less takes all.")] = 0,
    max_planner_tokens: Annotated[int, _flag("max_planner_tokens", "The longest plan.", min=1)] = 1024,
    max_validator_tokens: Annotated[int, _flag("max_validator_tokens", "The longest critique.", min=1)] = 512,
    max_fixer_tokens: Annotated[int, _flag("max_fixer_tokens", "The longest fix.", min=1)] = 512,
    planner_format: Annotated[
        Literal["qwen", "llama3"], _flag("planner_format", "Its chat format.")
    ] = "qwen",
    griffith_prompts: Annotated[bool, _flag("griffith_prompts", f"Use {GRIFFITH_PROMPTS}.")] = False,
    ready_prompts: Annotated[
        str | None, _flag("ready_prompts", "Another file or data set of prompts.")
    ] = None,
    prompt_dir: Annotated[
        Path | None, _flag("prompt_dir", "Your checkpoints' templates.", exists=True, file_okay=False)
    ] = None,
    pick: Annotated[
        Literal["final", "first"],
        _flag("pick", "Grade a reply's final query, or its first as old drivers do."),
    ] = "final",
    revision: Annotated[
        str | None, _flag("revision", "Labels the served weights, so runs reuse samples.")
    ] = None,
    split: Annotated[str, _flag("split", "`train` also exports pairs and RL prompts.")] = "eval",
    work_dir: Annotated[Path | None, _flag("work_dir", "By default, <output_file>.rollmill.")] = None,
    cache: Annotated[Path, _flag("cache", "The row cache.")] = Path("rollmill-cache"),
    cores: Annotated[int | None, _flag("cores", "The most cores to use. By default, all.", min=1)] = None,
) -> None:
    """Run the workflow from the flags of a MATS-style rollout driver."""
    import yaml

    from rollmill.core.config import parse_config
    from rollmill.store.atomic import replacing, write_text
    from rollmill.store.layout import Layout

    if output_file.resolve() == input_file.resolve():
        raise InputError("--output_file is the input file. Name another.")
    if prompt_dir is None:
        say(WORDING_WARNING)
    driver = Driver(
        hosts={
            "planner": planner_host,
            "validator": validator_host,
            "validator_sel": validator_sel_host,
            "validator_cond": validator_cond_host,
            "fixer": fixer_host,
        },
        k={"planner": k, "validator": k_val, "fixer": k_fix},
        max_tokens={
            "planner": max_planner_tokens,
            "validator": max_validator_tokens,
            "fixer": max_fixer_tokens,
        },
        temperature=temperature,
        mixed_temp=mixed_temp,
        top_p=top_p,
        planner_format=planner_format,
        prompt_dir=prompt_dir,
    )
    source = {
        "split": split,
        "path": str(input_file),
        "limit": max_questions if max_questions > 0 else None,
        "prompts": ready_prompts or (GRIFFITH_PROMPTS if griffith_prompts else None),
    }
    work = work_dir or output_file.with_name(f"{output_file.name}.rollmill")
    unfinished = work / "unfinished-revision"
    label = revision or _revision_of_this_run(unfinished)
    settings = {"output": str(work), "cache": str(cache), "seed": seed} | driver.settings(source, label)
    settings["grading"] = {"pick": pick}
    parse_config(settings)

    with _alone_in(work):
        write_text(work / "config.yaml", yaml.safe_dump(settings, sort_keys=False))
        if revision is None:
            unfinished.write_text(label)
        _run_workflow(work / "config.yaml", cores)
        with replacing(output_file) as scratch:
            shutil.copyfile(Layout(work).trajectories(f"round0/{split}"), scratch)
        unfinished.unlink(missing_ok=True)
    say(f"Wrote {output_file}. The same run as a config: {work / 'config.yaml'}")


def _alone_in(work: Path) -> ExitStack:
    from rollmill.store.locks import locked

    def refuse() -> None:
        raise InputError(f"Another run is using {work}. Wait for it, or name another --output_file.")

    held = ExitStack()
    try:
        work.mkdir(parents=True, exist_ok=True)
        held.enter_context(locked(work / "lock", refuse))
    except OSError as error:
        raise InputError(f"Cannot write to {work}: {error.strerror}.") from None
    return held


def _revision_of_this_run(unfinished: Path) -> str:
    """Every checkpoint is served under the same name, so unlabelled samples may serve only their own run."""
    if unfinished.exists():
        say(f"Resuming an unfinished run. If the served weights have changed, delete {unfinished} first.")
        return unfinished.read_text()
    return f"run-{uuid.uuid4().hex[:12]}"


def _run_workflow(config: Path, cores: int | None) -> None:
    from rollmill.cli.workflow import snakemake_command, with_display

    # This command holds a lock of its own.
    command = snakemake_command(["--nolock", "--cores", str(cores or "all")], [config])
    with subprocess.Popen(command, env=with_display()) as workflow:
        # Ctrl-C reaches Snakemake by itself, and it must be waited for while it stops its jobs.
        signal.signal(signal.SIGINT, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: workflow.terminate())
    if workflow.returncode:
        raise typer.Exit(max(workflow.returncode, 1))


RawConfig = dict[str, Any]

# The planner's template is only the MATS layout, so a user's own is rightly equal to it.
OWN_WORDING = ("validator", "unified-validator", "fixer")


@dataclass(frozen=True, kw_only=True)
class Driver:
    hosts: dict[str, str]  # by served name
    k: dict[str, int]  # by role: planner, validator, fixer
    max_tokens: dict[str, int]  # by role
    temperature: float
    mixed_temp: str
    top_p: float
    planner_format: str
    prompt_dir: Path | None

    def settings(self, source: RawConfig, revision: str) -> RawConfig:
        stages = self._stages()
        return {
            "preset": "mats",
            "data": [source],
            "models": {stage["name"]: self._model(stage["name"], revision) for stage in stages},
            "stages": stages,
            "pairs": _pair_sets(stages) if source["split"] == TRAIN_SPLIT else [],
        }

    def _url(self, name: str) -> str | None:
        host = self.hosts[name].strip()
        if host.lower() in ("", "none"):
            return None
        return host if "://" in host else f"http://{host}"

    def _model(self, name: str, revision: str) -> RawConfig:
        chat_format = self.planner_format if name == "planner" else "qwen"
        server = {"engine": "server", "url": self._url(name), "served_name": name}
        return server | {"revision": revision, "chat_format": chat_format}

    def _stages(self) -> list[RawConfig]:
        if not self._url("planner"):
            raise InputError("--planner_host is required, such as http://localhost:8100.")
        planner = self._stage("planner", "planner", self._template("planner"))
        if self.mixed_temp.strip():
            planner["temperature"] = _temperatures(self.mixed_temp)
        fixers = [self._stage("fixer", "fixer", self._template("fixer"))] if self._url("fixer") else []
        return [planner, *(stage | {"output": "critique"} for stage in self._validators()), *fixers]

    def _validators(self) -> list[RawConfig]:
        select, condition = self._url("validator_sel"), self._url("validator_cond")
        if select and condition:
            prompt = self._template("validator")
            return [
                self._stage("validator_sel", "validator", prompt) | {"section": "select"},
                self._stage("validator_cond", "validator", prompt)
                | {"section": "condition", "paired_with": "validator_sel"},
            ]
        if select or condition:
            say("Warning: --validator_sel_host and --validator_cond_host work only together. Using neither.")
        if self._url("validator"):
            return [self._stage("validator", "validator", self._template("unified-validator", "validator"))]
        return []

    def _stage(self, name: str, role: str, prompt: str) -> RawConfig:
        sampling = {"temperature": self.temperature, "top_p": self.top_p, "max_tokens": self.max_tokens[role]}
        return {"name": name, "model": name, "prompt": prompt, "k": self.k[role]} | sampling

    def _template(self, *names: str) -> str:
        from rollmill.prompts.templates import builtin_templates

        if self.prompt_dir is None:
            return names[0]
        for name in names:
            if (path := self.prompt_dir / f"{name}.jinja").is_file():
                if (
                    name in OWN_WORDING
                    and path.read_bytes() == builtin_templates()[f"mats/{name}"].read_bytes()
                ):
                    say(f"Warning: {path} is in use and still has the built-in wording.")
                return str(path)
        if names[0] in OWN_WORDING:
            say(
                f"Warning: {self.prompt_dir} has no {names[0]}.jinja, so the built-in wording is used for it."
            )
        return names[0]


def _temperatures(listed: str) -> list[float]:
    try:
        return [float(each) for each in listed.split(",") if each.strip()]
    except ValueError:
        raise InputError(f"--mixed_temp: expected numbers such as 0.5,0.7,1.0, not '{listed}'.") from None


def _pair_sets(stages: list[RawConfig]) -> list[RawConfig]:
    pair_sets: list[RawConfig] = [{"name": "planner-indep", "stage": "planner", "signal": "reward"}]
    if stages[-1]["name"] == "fixer":
        pair_sets += [
            {"name": f"{s['name']}-collab", "stage": s["name"], "signal": "value"} for s in stages[:-1]
        ]
        within = "draft" if stages[-1]["k"] == 1 else "prompt"
        pair_sets.append({"name": "fixer", "stage": "fixer", "signal": "reward", "within": within})
    return pair_sets
