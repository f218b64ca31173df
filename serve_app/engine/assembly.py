"""Build the engines: the padded one, and the continuous one on the fastest kernels that match."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

from transformers import PreTrainedModel

from serve_app.adapters.adapter import LoweredAdapter, PeftAdapter, Tier, base_adapter
from serve_app.adapters.peft.lowering import whole_model
from serve_app.base.encoders import is_encoder
from serve_app.base.lazy import packed_bytes, weight_bytes
from serve_app.base.quantized.bitsandbytes import rounds_its_inputs
from serve_app.base.split.parameter import ranks_of
from serve_app.base.views import make_view
from serve_app.engine.continuous.engine import ContinuousEngine
from serve_app.engine.decoders.choice import cache_specs
from serve_app.engine.faults import is_out_of_memory, reason_for
from serve_app.engine.first_pass import first_logits, sample_tokens
from serve_app.engine.interface import Admission, Engine
from serve_app.engine.kernels.contract import Kernels
from serve_app.engine.kernels.plain.kernels import PlainKernels
from serve_app.engine.memory import available_bytes
from serve_app.engine.model.runner import BatchedModel
from serve_app.engine.options import EngineOptions
from serve_app.engine.padded.call import hand_over_decoding
from serve_app.engine.padded.engine import PaddedEngine
from serve_app.engine.padded.padding import longest_padded_row
from serve_app.engine.probe.checks import LONG_CHUNK_ENDS, StartupProbe
from serve_app.engine.process import release_freed_memory
from serve_app.engine.proofs import Proofs
from serve_app.errors import LoadError, UnsupportedError
from serve_app.messages import BASE_NAME

logger = logging.getLogger(__name__)

MakeKernels = Callable[[PreTrainedModel], Kernels]
Wanted = Literal["auto", "continuous", "padded"]


class Engines:
    """The engines of one base. They run rows once they are started."""

    def __init__(
        self, base: PreTrainedModel, options: EngineOptions, wanted: Wanted, proofs: Proofs | None
    ) -> None:
        hand_over_decoding(base)
        first_logits(base, sample_tokens(base))
        self._base = base
        self._continuous: ContinuousEngine | None = None
        try:
            if wanted == "padded":
                raise UnsupportedError("the settings ask for it")
            logger.info("Checking the kernels against PEFT. The first start also compiles them.")
            self._continuous = continuous_engine(base, options, proofs=proofs)
            why_padded = "PEFT itself must run it"
        except UnsupportedError as error:
            if wanted == "continuous":
                raise LoadError(
                    f"The continuous engine cannot serve this model, because {error}. "
                    "Set `engine: auto`."
                ) from None
            why_padded = str(error)
        # A model that has passed the continuous engine's probe has no trouble with padding.
        needs_a_probe = self._continuous is None and not is_encoder(base.config)
        longest_row = longest_padded_row(base, needs_a_probe)
        self._padded = PaddedEngine(options, longest_row, why_padded)
        self.default: Engine = self._continuous or self._padded
        """The one that runs the base."""
        self.all: list[Engine] = [each for each in (self._continuous, self._padded) if each]

    @property
    def kernels_name(self) -> str | None:
        return self._continuous.model.kernels.name if self._continuous else None

    def admit_base(self) -> Admission:
        if self._continuous:
            return self.pack(base_adapter(self._base))
        return self._padded.verify(whole_model(make_view(self._base), BASE_NAME), self._base)

    def pack(self, adapter: LoweredAdapter) -> Admission:
        """Lay it out for the default engine's kernels. Nothing is checked against PEFT."""
        if self._continuous is None:
            raise UnsupportedError("the padded engine runs only whole models")
        packed = self._continuous.model.modules.pack(adapter)
        return Admission((packed,), Tier.LOWERED, "it is lowered into the batched kernels")

    def verify(self, adapter: PeftAdapter, base: PreTrainedModel) -> tuple[Engine, Admission]:
        """The fastest engine that gives PEFT's answers. `base` is the view that PEFT wrapped."""
        try:
            return self.default, self.default.verify(adapter, base)
        except UnsupportedError as error:
            reason = str(error)
        return self._padded, replace(self._padded.verify(adapter, base), reason=reason)

    def start(self, expects_padded_rows: bool) -> None:
        if self._continuous:
            modules = self._continuous.model.modules
            modules.take_over_weights()
            logger.info("The kernels run %s.", modules.summary)
        ranks_of(self._base).call(release_freed_memory)
        for engine in self.all:
            engine.start(expects_padded_rows)
        logger.info("Engine: %s, because %s.", self.default.name, self.default.reason)


def continuous_engine(
    base: PreTrainedModel,
    options: EngineOptions,
    candidates: Sequence[MakeKernels] = (),
    proofs: Proofs | None = None,
) -> ContinuousEngine:
    """On the first kernels that match PEFT. Raises UnsupportedError if none do."""
    candidates = candidates or _candidates(base, options)
    claim = (options, _has_room_to_pack(base))
    found = proofs.read(claim) if proofs else None
    if found and (proven := _proven_engine(base, options, candidates[0], found)):
        return proven
    try:
        probe = _make_probe(base, options)
    except Exception as error:
        raise UnsupportedError(reason_for(error)) from None
    reason = ""
    for make_kernels in candidates:
        attempt = partial(_checked_engine, base, options, make_kernels, probe)
        try:
            engine = _try_twice_for_memory(base, attempt)
        except Exception as error:
            if is_out_of_memory(error):
                raise LoadError(
                    "The model leaves too little memory to run it. Set `quantization: int4`, or "
                    "give it more memory."
                ) from error
            reason = reason_for(error)
        else:
            if proofs and make_kernels is candidates[0]:  # a fault may pass, so none is kept
                proofs.write(claim, engine.reason)
            return engine
        name = "plain PyTorch" if make_kernels is plain_kernels else "its tuned kernels"
        logger.warning("The continuous engine will not use %s, because %s.", name, reason)
        release_freed_memory()  # the failed candidate's
    raise UnsupportedError(reason)


def plain_kernels(base: PreTrainedModel) -> Kernels:
    return PlainKernels(base.dtype, base.device)


def cpu_kernels(base: PreTrainedModel) -> Kernels:
    from serve_app.engine.kernels.cpu.kernels import CpuKernels

    is_alone = ranks_of(base).size == 1
    return CpuKernels(base.dtype, packs=_has_room_to_pack(base), replays=is_alone)


def _has_room_to_pack(base: PreTrainedModel) -> bool:
    copied = weight_bytes(base) - packed_bytes(base)  # packed weights move one at a time
    return available_bytes() > 2 * copied * ranks_of(base).size


def gpu_kernels(base: PreTrainedModel, graphs: bool = False) -> Kernels:
    from serve_app.engine.kernels.gpu.kernels import GpuKernels

    return GpuKernels(base.dtype, base.device, graphs)


def _candidates(base: PreTrainedModel, options: EngineOptions) -> list[MakeKernels]:
    """The fastest first."""
    if not options.tuning:
        return [plain_kernels]
    if base.device.type == "cpu":
        return [cpu_kernels, plain_kernels]
    # The 8-bit product waits for the card, which a graph cannot do.
    if is_encoder(base.config) or rounds_its_inputs(base):
        return [gpu_kernels, plain_kernels]
    return [partial(gpu_kernels, graphs=True), gpu_kernels, plain_kernels]


def _make_probe(base: PreTrainedModel, options: EngineOptions) -> StartupProbe:
    specs = cache_specs(base)  # it raises if no decoder can run the model
    is_a_decoder = not (is_encoder(base.config) or specs.has_cross_attention)
    has_room = is_a_decoder and options.context_length > LONG_CHUNK_ENDS[-1]
    return StartupProbe(base, with_a_long_row=has_room and base.device.type == "cuda")


def _proven_engine(
    base: PreTrainedModel, options: EngineOptions, make_kernels: MakeKernels, found: str
) -> ContinuousEngine | None:
    try:
        model = _on_all_ranks(base, make_kernels)
    except Exception as error:
        logger.info("The kernels are checked again, because %s.", reason_for(error))
        return None
    return ContinuousEngine(model, options, f"{found} at an earlier start")


def _checked_engine(
    base: PreTrainedModel, options: EngineOptions, make_kernels: MakeKernels, probe: StartupProbe
) -> ContinuousEngine:
    model = _on_all_ranks(base, make_kernels)
    error = probe.check(model)
    reason = f"its logits match transformers + PEFT to {error:.1g} ({model.kernels.name})"
    return ContinuousEngine(model, options, reason)


def _on_all_ranks(base: PreTrainedModel, make_kernels: MakeKernels) -> BatchedModel:
    ranks = ranks_of(base)
    model = ranks.mirror(_batched_model, base, make_kernels)
    ranks.mirror(getattr, model, "modules")
    return model


def _batched_model(base: PreTrainedModel, make_kernels: MakeKernels) -> BatchedModel:
    return BatchedModel(base, make_kernels(base))


def _try_twice_for_memory(
    base: PreTrainedModel, attempt: Callable[[], ContinuousEngine]
) -> ContinuousEngine:
    if base.device.type == "cuda":
        release_freed_memory()  # old views of the base would keep weights that the kernels move
    try:
        return attempt()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    release_freed_memory()
    return attempt()
