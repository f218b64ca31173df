"""Tiny random models and adapters on disk, and what plain transformers + PEFT answer with them."""

import copy
import warnings
from functools import cache

import peft
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from serve_app.base.experts import expert_weights, is_router, stacked_experts
from serve_app.base.linears import inner_linears
from serve_app.private.bitsandbytes import settle_quantized_layers
from tests.support.families import FAMILIES, LEFT_OUT

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
PROMPTS = [
    "the river",
    "a stone in the garden is green and the light on the water is yellow, " * 3,
    "Grüße, 世界! what is the question",
    "one",
]
_CORPUS = [*PROMPTS, "the answer to the question is in the letter that the doctor sent"] * 3
_LLAMA_LIKE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
_GPT_LIKE = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512}
_WINDOWED = {**_LLAMA_LIKE, "sliding_window": 24}
_UNTIED = {"tie_word_embeddings": False}
ARCHITECTURES = {
    "llama": ("llama", _LLAMA_LIKE),
    "mistral": ("mistral", _WINDOWED),
    "qwen2": ("qwen2", {**_WINDOWED, "use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", {**_LLAMA_LIKE, "head_dim": 24}),
    "gptj": ("gptj", {**_GPT_LIKE, "rotary_dim": 8}),
    "gpt2": ("gpt2", _GPT_LIKE),
    "gemma2": ("gemma2", {**_WINDOWED, "head_dim": 16, "attn_logit_softcapping": 2.0} | _UNTIED),
    "phi3": ("phi3", _LLAMA_LIKE),
    "gpt_neox": ("gpt_neox", _LLAMA_LIKE),
    "opt": ("opt", {**_LLAMA_LIKE, "ffn_dim": 96, "word_embed_proj_dim": 64, "init_std": 0.2}),
    "bloom": ("bloom", {"hidden_size": 64, "n_layer": 2, "n_head": 4}),
    "rwkv": ("rwkv", {"hidden_size": 64, "num_hidden_layers": 2, "context_length": 512}),
    "dynamic_rope": (
        "llama",
        {**_LLAMA_LIKE, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    ),
    "t5": (
        "t5",
        {"d_model": 64, "d_ff": 96, "d_kv": 16, "num_layers": 2, "num_heads": 4}
        | {"decoder_start_token_id": 0, "initializer_factor": 3.0},
    ),
}
ARCHITECTURES["flan_t5"] = (
    "t5",
    ARCHITECTURES["t5"][1]
    | {"feed_forward_proj": "gated-gelu", "initializer_factor": 1.5, **_UNTIED}
    | {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 20},
)
_BART_LIKE = {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 96}.items()
} | {
    "d_model": 64,
    "decoder_start_token_id": 2,
    "forced_eos_token_id": None,
    "init_std": 0.2,
    **_UNTIED,
}
for _name, _kind in {"bart": "bart", "nllb": "m2m_100", "marian": "marian"}.items():
    ARCHITECTURES[_name] = (_kind, _BART_LIKE)
for _name, (_kind, _changes) in (FAMILIES | LEFT_OUT).items():
    ARCHITECTURES[_name] = (_kind, _LLAMA_LIKE | _changes)
_SLOW_LLAMA = """
import time
import transformers

class SlowLlama(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_forward_pre_hook(lambda *_: time.sleep(0.04))
"""


@cache
def _trained_tokenizer():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(_CORPUS, trainer)
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return core


def make_tokenizer(chat_template=CHAT_TEMPLATE):
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=copy.deepcopy(_trained_tokenizer()),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=chat_template,
    )


def make_model(architecture="llama", **changes):
    kind, sizes = ARCHITECTURES[architecture]
    ids = {"vocab_size": 320, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    # Weights this large make attention matter, so that a wrong mask changes the tokens.
    options = {"initializer_range": 0.2, **ids, **sizes, **changes}
    config = hf.AutoConfig.for_model(kind, **copy.deepcopy(options))
    torch.manual_seed(0)
    model = _auto_class(config).from_config(config, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # or the state would fade within a few tokens
            parameter.data.uniform_(-4, -2)
        elif name.endswith(("dt_bias", "sinks", "proj_bias", "conv1d.weight", "conv.weight")):
            parameter.data.normal_(std=0.5)
        elif parameter.ndim == 1 and ("bias" in name or "norm" in name or "ln_" in name):
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def save_model(folder, architecture="llama", **changes):
    make_model(architecture, **changes).save_pretrained(folder)
    make_tokenizer(None if architecture == "t5" else CHAT_TEMPLATE).save_pretrained(folder)
    return folder


def save_slow_model(folder):
    """The same weights as `save_model`, as remote code that sleeps in each step.

    Rows can be kept running on it, as on a GPU, without taking a core from the other tests.
    """
    classes = {"AutoModelForCausalLM": "slow.SlowLlama"}
    save_model(folder, max_position_embeddings=100_000, auto_map=classes)
    (folder / "slow.py").write_text(_SLOW_LLAMA)
    return folder


def save_parrot(folder, pieces, template=CHAT_TEMPLATE, special=(), **tokenizer_settings):
    """A model that answers every prompt with `pieces`, each an added token, and then ends.

    Its layers add nothing, so each token's embedding alone picks the next token.
    """
    tokenizer = make_tokenizer(template)
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.add_tokens([piece for piece in pieces if piece not in special])
    for name, value in tokenizer_settings.items():
        setattr(tokenizer, name, value)
    model = make_model(vocab_size=384, num_hidden_layers=1, tie_word_embeddings=False)
    model.config.max_position_embeddings = 2048  # tool definitions are long in this tokenizer
    ids, directions = tokenizer.convert_tokens_to_ids([*pieces, "</s>"]), torch.eye(64)
    for name, parameter in model.named_parameters():
        parameter.data.fill_(1.0 if "norm" in name else 0.0)
    model.model.embed_tokens.weight.data[:] = directions[0]
    model.model.embed_tokens.weight.data[ids[:-1]] = directions[1 : len(ids)]
    model.lm_head.weight.data[ids] = 5 * directions[: len(ids)]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _auto_class(config):
    return hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM


def load_model(folder, **options):
    config = hf.AutoConfig.from_pretrained(folder)
    plain = {"attn_implementation": "eager", "use_kernels": False}
    model = _auto_class(config).from_pretrained(folder, **plain, **options)
    # Left alone, bitsandbytes repacks 4-bit weights on some CPUs and erases 8-bit scales on all.
    # Either way PEFT's DoRA would be no reference.
    settle_quantized_layers(model)
    return model


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear", **options})


def linear_targets(model):
    """Every linear layer that PEFT accepts."""
    mixers = {name for name, module in model.named_modules() if hasattr(module, "A_log")}
    return [name for name in inner_linears(model) if name.removesuffix(".out_proj") not in mixers]


def lora_on_experts(model, **options):
    """On the stacked experts, their routers, and one linear layer."""
    stacked = stacked_experts(model).items()
    weights = [f"{name}.{key}" for name, module in stacked for key in expert_weights(module)]
    weights += [f"{name}.weight" for name, module in model.named_modules() if is_router(module)]
    return lora(r=3, target_modules=linear_targets(model)[:1], target_parameters=weights, **options)


def trained(model, config, seed=1, strength=0.1, task=None):
    """Noise stands in for training, since a fresh adapter changes nothing."""
    config = copy.deepcopy(config)
    config.task_type = task or ("SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM")
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(model, config)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data + strength * torch.randn_like(parameter)
    return adapted.eval()


def save_adapter(folder, base, config=None, seed=1, strength=0.1, **loading):
    trained(load_model(base, **loading), config or lora(), seed, strength).save_pretrained(folder)
    return folder


def load_classifier(base, labels=3, **options):
    return hf.AutoModelForSequenceClassification.from_pretrained(
        base, num_labels=labels, attn_implementation="eager", **options
    )


def save_classifier(folder, base, config=None, labels=("bad", "fine", "good"), **options):
    """Returns the model too. Its config, which has the labels' names, is saved beside it."""
    model = load_classifier(base, len(labels), id2label=dict(enumerate(labels)), **options)
    adapted = trained(model, config or lora(), task="SEQ_CLS")
    adapted.save_pretrained(folder)
    model.config.save_pretrained(folder)
    return adapted


@torch.no_grad()
def class_logits(model, prompt):
    ids = torch.tensor([make_tokenizer().encode(prompt) if isinstance(prompt, str) else prompt])
    return model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0]


class Reference:
    """Plain transformers + PEFT, one prompt at a time."""

    def __init__(self, base, adapter=None, **options):
        self.tokenizer = hf.AutoTokenizer.from_pretrained(base)
        self.model, self._greedy = load_model(base, **options), {}
        if adapter:
            with warnings.catch_warnings(action="ignore"):
                self.model = peft.PeftModel.from_pretrained(self.model, adapter)

    def tokens(self, prompt, count=12, **options):
        ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        if options:
            return generate(self.model, ids, count, **options)
        if (key := (count, *ids)) not in self._greedy:
            self._greedy[key] = generate(self.model, ids, count)
        return list(self._greedy[key])

    @torch.no_grad()
    def logprobs(self, ids):
        """For each token but the first, the log probabilities of all that could stand there."""
        inputs = torch.tensor([ids])
        logits = self.model(input_ids=inputs, attention_mask=torch.ones_like(inputs)).logits
        return logits[0, -len(ids) : -1].float().log_softmax(-1)

    def scores(self, ids):
        return self.logprobs(ids)[range(len(ids) - 1), ids[1:]].tolist()

    def text(self, prompt, count=12, **options):
        return self.tokenizer.decode(
            self.tokens(prompt, count, **options), skip_special_tokens=True
        )


def generate(model, ids, count=12, **options):
    inputs = torch.tensor([ids], device=model.device)
    output = model.generate(
        input_ids=inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=count,
        **{"do_sample": False, **options},
    )
    return output[0, 1 if model.config.is_encoder_decoder else len(ids) :].tolist()
