"""Turns the flags of a MATS-style rollout driver into a configuration."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollmill.core.errors import InputError
from rollmill.core.progress import say
from rollmill.core.task import TRAIN_SPLIT
from rollmill.prompts.templates import builtin_templates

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
