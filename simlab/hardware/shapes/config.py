"""Read a model's config.json without transformers. Model families have many names for the same size."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from simlab.core.errors import SimlabError
from simlab.core.files import PathLike
from simlab.core.records import count, counts, json_document
from simlab.hardware import catalogue


@dataclass(frozen=True)
class Config:
    fields: dict[str, Any]
    where: str
    layer: int = 0  # `size` gives this layer's sizes, where they differ by layer.

    def get(self, *names: str, default: Any = None) -> Any:
        """Return the value of the first of these keys that is set."""
        return next((self.fields[name] for name in names if self.fields.get(name) is not None), default)

    def table(self, name: str) -> dict[str, Any]:
        return self.fields[name] if isinstance(self.fields.get(name), dict) else {}

    def listed(self, *names: str) -> list[Any] | None:
        value = self.get(*names)
        if not isinstance(value, list | tuple | None):
            raise SimlabError(f"{self.where}: '{names[0]}' must be a list, but is {value!r:.40}.")
        return None if value is None else list(value)

    def counts(self, *names: str) -> list[int] | None:
        """Return a list of whole numbers, such as the indices of layers."""
        values = self.listed(*names)
        return None if values is None else counts(values, names[0], self.where)

    def for_this_layer(self, name: str) -> Any:
        """Return a key's value, or this layer's entry if the value is a list."""
        value = self.fields.get(name)
        if isinstance(value, list | tuple) and len(value) <= self.layer:
            raise SimlabError(f"{self.where}: '{name}' has {len(value)} entries, but the model has more layers.")
        return value[self.layer] if isinstance(value, list | tuple) else value

    def size(self, *names: str, default: int | None = None) -> int:
        """Return the first of these sizes that is above 0."""
        for name in names:
            if self.fields.get(name) and (size := count(self.for_this_layer(name), name, self.where)):
                return size
        if default is None:
            raise SimlabError(f"{self.where} lacks '{names[0]}'. Give a transformer's config.json, or its folder.")
        return default

    def at_layer(self, index: int) -> "Config":
        per_layer = self.table("per_layer_config")
        sizes = next((sizes for key, sizes in per_layer.items() if str(key).zfill(9) == f"{index:09}"), None)
        return replace(self, fields=self.fields | sizes if isinstance(sizes, dict) else self.fields, layer=index)

    @property
    def family(self) -> str:
        """The `model_type`, which is made the same for a text model and for the multimodal model that holds it."""
        return str(self.get("model_type", default="")).removesuffix("_text")

    @property
    def hidden(self) -> int:
        return self.size("hidden_size", "n_embd", "d_model")


ConfigLike = PathLike | dict[str, Any] | Config


def read_config(config: ConfigLike) -> Config:
    if isinstance(config, Config):
        return config
    where = "The config"
    if not isinstance(config, dict):
        where = str(Path(config, "config.json") if Path(config).is_dir() else config)
        listed = catalogue.model_config(where)
        config = listed if listed and not Path(where).exists() else json_document(where)
    if not isinstance(config, dict):
        raise SimlabError(f"{where} is no model's config.json.")
    text = Config(config, where).table("text_config")
    return Config(config | {name: value for name, value in text.items() if value is not None}, where)
