"""Loading, adapting and saving a Transformers model."""

import copy
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from math import inf
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from sparring.core.errors import SparringError, unknown
from sparring.core.io import read_json
from sparring.core.user_files import file_hash
from sparring.runs.contents import located
from sparring.runs.inputs import LARGE

_ADAPTER = "adapter_model.safetensors"
# One copy of a base model's weights, however many adapters play on it.
_loaded: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
_TO_SHARD = ContextVar("to_shard", default=False)


@contextmanager
def loading_to_shard() -> Iterator[None]:
    """Inside, a model stays on the CPU, so that only its shard need reach a GPU. Full weights are in float32."""
    token = _TO_SHARD.set(True)
    try:
        yield
    finally:
        _TO_SHARD.reset(token)


def _load_base(loader: Any, name: str, revision: str | None, device: torch.device, dtype: torch.dtype) -> Any:
    """A frozen model that is never run or changed. It is loaded once for as long as somebody holds it."""

    def key() -> Hashable:
        if Path(name).is_dir():  # whose files may have been written again, or be a run's copy of another's
            files = [file for pattern in ("*config.json", "*.safetensors") for file in Path(name).glob(pattern)]
            return device, dtype, *sorted((file.name, _identity(file)) for file in files)
        return name, device, dtype, _commit_of(name, revision)

    network = _loaded.get((loader, key()))
    if network is None:
        network = loader.from_pretrained(
            name, revision=revision, dtype=dtype, trust_remote_code=False, use_safetensors=True
        )
        _loaded[loader, key()] = network.requires_grad_(False).to(device)
    return network


def _identity(file: Path) -> Hashable:
    """A small file by what it holds, and a large one by its place on the disk, which its hard links share."""
    status = file.stat()
    return file_hash(file) if status.st_size < LARGE else (status.st_dev, status.st_ino, status.st_mtime_ns)


def _copy_modules(base: Any, *, share: bool) -> Any:
    """A model with modules of its own, which can take an adapter. With `share` its weights are the base's."""
    return copy.deepcopy(base, {id(weight): weight for weight in base.parameters()} if share else {})


def _leaves_base_alone(folder: Path, config: Mapping[str, Any]) -> bool:
    """Loading some adapters writes to the base: those that hold embeddings, or that start from its weights."""
    if not (folder / _ADAPTER).is_file() or config.get("init_lora_weights", True) not in (True, False, "gaussian"):
        return False
    return all(".lora_" in name for name in _adapter_weight_names(folder))


def _adapter_weight_names(folder: Path) -> list[str]:
    with safe_open(folder / _ADAPTER, "pt") as file:
        return file.keys()


def _commit_of(name: str, revision: str | None) -> str | None:
    """The commit of a model that has been downloaded from the Hub."""
    cached = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(cached).parent.name if isinstance(cached, str) else revision  # .../snapshots/COMMIT/config.json


class Model:
    """A causal language model with its tokenizer, and perhaps a LoRA adapter.

    Attributes:
        network: The Transformers model, with any adapter inside it.
        device: Where it runs.
        source: Where it came from: a name on the Hugging Face Hub, or an absolute path.
        revision: The commit of the base model, if that is on the Hub.
        base_config: The configuration in the base model's files.
        multimodal: Whether that base also reads images. Only its language model is run and trained.
        stops: The end tokens that its generation settings list.
    """

    def __init__(self, source: str, revision: str | None, device: torch.device, dtype: torch.dtype) -> None:
        folder = Path(source).expanduser()
        self.source = base = str(folder.resolve()) if folder.is_dir() else source
        self._peft: Any = None
        self.device, device = device, torch.device("cpu") if _TO_SHARD.get() else device
        has_adapter = (folder / "adapter_config.json").is_file()
        if has_adapter:
            adapter = read_json(folder / "adapter_config.json")
            base, revision = located(adapter["base_model_name_or_path"], folder), revision or adapter.get("revision")
            if Path(base).is_absolute() and not Path(base).is_dir():
                raise SparringError(
                    f"The base model of {source} is no longer in {base}. Put it back, or link it there."
                )
        self.base_name = base
        with _loading(base):
            self.base_config = transformers.AutoConfig.from_pretrained(base, revision=revision, trust_remote_code=False)
            self.multimodal = _is_multimodal(self.base_config)
            loader = _auto_class(self.base_config, folder if has_adapter else None)
            self._base = _load_base(loader, base, revision, device, dtype)  # held, so that others find it loaded
            self.network = _copy_modules(self._base, share=not has_adapter or _leaves_base_alone(folder, adapter))
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                base, revision=revision, trust_remote_code=False
            )
            if self.multimodal:
                _check_causal(self.network)
        self.revision = None if Path(base).is_dir() else _commit_of(base, revision)
        if has_adapter:
            from peft import PeftModel

            with _loading(source):
                self._peft = PeftModel.from_pretrained(
                    self.network, self.source, is_trainable=True, strict_adapter_check="error"
                )
        self.network.eval()  # also in training: dropout would make the sampler and the trainer disagree
        stops = self.network.generation_config.eos_token_id
        self.stops: list[int] = [stops] if isinstance(stops, int) else stops or []

    @property
    def has_adapter(self) -> bool:
        return self._peft is not None

    @property
    def max_positions(self) -> float:
        """The longest sequence that it takes."""
        return getattr(self.network.config.get_text_config(), "max_position_embeddings", None) or inf

    @property
    def vocab_size(self) -> int:
        return self.network.config.get_text_config().vocab_size

    def make_trainable(self, rank: int, alpha: float, top: int, targets: Sequence[str], seed: int) -> None:
        """Add an adapter of this rank, or for rank 0 unfreeze the weights. A loaded adapter is kept."""
        if self.has_adapter:
            return
        if rank == 0 and self._base is not None:
            self.network, self._base = _copy_modules(self._base, share=False), None
        layers = decoder_layers(self.network)
        if top and top > len(layers):
            raise SparringError(f"layers is {top}, but {self.source} has only {len(layers)}.")
        chosen = layers[-top:] if top else layers
        if rank == 0:
            (chosen if top else self.network).requires_grad_(True)
            return
        from peft import LoraConfig, get_peft_model

        inside = set(chosen.modules())
        linear = {n: m for n, m in self.network.named_modules() if m in inside and isinstance(m, nn.Linear | Conv1D)}
        experts = [  # a mixture keeps those of a layer in one weight, [experts, rows, columns]
            f"{name}.{key}"
            for name, module in self.network.named_modules()
            for key, weight in module.named_parameters(recurse=False)
            if module in inside and weight.ndim == 3 and "expert" in type(module).__name__.lower()
        ]
        kinds = sorted({name.rpartition(".")[2] for name in [*linear, *experts]})
        for target in targets:
            if target not in kinds:
                raise unknown("lora_targets entry", target, kinds)
        config = LoraConfig(
            task_type="CAUSAL_LM",
            r=rank,
            lora_alpha=alpha,
            target_modules=[name for name in linear if name.rpartition(".")[2] in (targets or kinds)],
            target_parameters=[name for name in experts if name.rpartition(".")[2] in (targets or kinds)] or None,
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear.values()),
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self._peft = get_peft_model(self.network, config, revision=self.revision)
        self.network.eval()

    def release_weights(self, kept: Collection[torch.Tensor]) -> dict[str, nn.Parameter]:
        """Put empty weights in place of all but those `kept`, and return them by name. The rest goes to the device."""
        named = {name: weight for name, weight in self.network.named_parameters() if weight not in kept}
        empty = {weight: nn.Parameter(weight.new_empty(0), weight.requires_grad) for weight in named.values()}
        for module in self.network.modules():
            for name, weight in [*module.named_parameters(recurse=False)]:
                setattr(module, name, empty.get(weight, weight))  # the old one may be shared with other policies
        self._base = None
        self.network.to(self.device)
        return {name: empty[weight] for name, weight in named.items()}

    def targets(self) -> dict[str, list[str]]:
        """The full names of what the adapter adapts, by the keys of PEFT's configuration."""
        tuner = self._peft.base_model
        return {"target_modules": tuner.targeted_module_names, "target_parameters": tuner.targeted_parameter_names}

    def merge(self) -> None:
        """Add the adapter to the weights, and drop it."""
        self._base = None
        for layer in [module.base_layer for module in self.network.modules() if hasattr(module, "base_layer")]:
            # A weight may be shared with other policies on this base, or be tied to the embeddings.
            for name, weight in [*layer.named_parameters(recurse=False)]:
                setattr(layer, name, nn.Parameter(weight.detach().clone(), requires_grad=False))
        self.network, self._peft = self._peft.merge_and_unload(safe_merge=True), None

    def save(self, folder: Path) -> None:
        """Write the adapter in PEFT's layout, or else the whole model with its tokenizer."""
        with _quiet():
            if self.has_adapter:
                # The base is shared with every policy on the same weights, so it may bear the name of another copy.
                self._peft.peft_config["default"].base_model_name_or_path = self.base_name
                self._peft.save_pretrained(folder, save_embedding_layers=False)
                (folder / "README.md").unlink(missing_ok=True)  # an empty model card
            else:
                self.network.save_pretrained(folder)
                self.tokenizer.save_pretrained(folder)


def decoder_layers(network: Any) -> nn.ModuleList:
    """The language model's stack of layers, whatever the architecture calls it."""
    language = network if network.config.get_text_config() is network.config else network.get_decoder()
    stacks = [module for module in language.modules() if isinstance(module, nn.ModuleList)]
    return max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()))


def frozen_depth(model: nn.Module, layers: nn.ModuleList) -> int:
    """How many of the lowest layers are frozen under trainable ones; 0 if nothing above them is trained."""
    trainable = {weight for weight in model.parameters() if weight.requires_grad}
    if not trainable or trainable - set(layers.parameters()):
        return 0
    return next(index for index, layer in enumerate(layers) if trainable & set(layer.parameters()))


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"  # MPS has not been run, and has had faults in attention
    try:
        return torch.empty(0, device=name).device
    except (AssertionError, RuntimeError, ImportError) as error:
        raise SparringError(f"Cannot use the device {name!r}: {str(error).splitlines()[0]}") from error


def choose_dtype(name: str, device: torch.device, *, full_weights: bool) -> torch.dtype:
    """bfloat16 crawls on most CPUs, and rounds small updates of full weights away."""
    if full_weights and _TO_SHARD.get():
        return torch.float32
    if name == "auto":
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native and not full_weights else torch.float32
    return getattr(torch, name)


def _is_multimodal(config: Any) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    return config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def _auto_class(config: Any, adapter: Path | None) -> Any:
    """A multimodal model is loaded whole if it has no class for text alone, or if its adapter names it so."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if not _is_multimodal(config):
        return transformers.AutoModelForCausalLM
    whole = config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if adapter and not whole:
        whole = any(".language_model." in name for name in _adapter_weight_names(adapter))
    return transformers.AutoModelForImageTextToText if whole else transformers.AutoModelForCausalLM


@torch.no_grad()
def _check_causal(network: Any) -> None:
    """Models that read images include some that need one, and some in which a token sees later ones."""
    try:
        first, second = network(input_ids=torch.tensor([[5, 6], [5, 7]], device=network.device)).logits[:, 0]
    except Exception as error:
        raise ValueError(f"It does not run on text alone ({error!r}).") from error
    if not torch.allclose(first, second, atol=0.02 * first.abs().max().item()):
        raise ValueError("A token's prediction depends on the tokens after it.")


@contextmanager
def _quiet() -> Iterator[None]:
    """Keep Transformers' progress bars out of ours."""
    previous = logging.set_tqdm_hook(lambda tqdm, args, kwargs: tqdm(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        with _quiet():
            yield
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise SparringError(
            f"Cannot load the model {name!r}. It must be a causal language model with safetensors weights, in a "
            f"folder or on the Hugging Face Hub. Cause: {str(error).strip().splitlines()[0]:.400}"
        ) from error
