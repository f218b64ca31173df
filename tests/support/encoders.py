"""Tiny random encoders, and adapters of them as sentence-transformers and PEFT save them."""

import warnings

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tests.support import tiny

TEXTS = [
    "the river",
    "a stone in the garden is green and the light on the waters is yellow, " * 2,
    "Grüße, 世界! what is the question",
    "one",
]
_WORDS = """the river a stone in garden is green and light on water yellow what question one yes no
query document passage ##s , ! :""".split()
_SPECIAL = {"cls_token": "[CLS]", "pad_token": "[PAD]", "sep_token": "[SEP]", "unk_token": "[UNK]"}
_BERT = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
_IDS = {"cls_token_id": 0, "sep_token_id": 2, "bos_token_id": 0, "eos_token_id": 2}
ENCODERS = {
    "bert": _BERT,
    "xlm-roberta": _BERT,
    "distilbert": {"dim": 32, "hidden_dim": 48, "n_heads": 2},
    "modernbert": _BERT | _IDS | {"local_attention": 8, "global_attn_every_n_layers": 2},
    "albert": _BERT | {"embedding_size": 16},
    "deberta-v2": _BERT | {"relative_attention": True, "pooler_hidden_size": 32},
    "mpnet": _BERT,
    "gemma3_text": _BERT
    | {"num_key_value_heads": 1, "head_dim": 16, "use_bidirectional_attention": True}
    | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
}
PADDED = ("deberta-v2",)


def make_tokenizer(with_types=True):
    vocabulary = {word: index for index, word in enumerate([*_SPECIAL.values(), *_WORDS])}
    core = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    core.normalizer = normalizers.BertNormalizer()
    core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    core.decoder = decoders.WordPiece()
    core.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    names = ["input_ids", *["token_type_ids"] * with_types, "attention_mask"]
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, model_input_names=names, **_SPECIAL)


def save_encoder(folder, kind="bert", auto=hf.AutoModel, **changes):
    shared = {"vocab_size": 40, "num_hidden_layers": 2, "max_position_embeddings": 64}
    options = {"initializer_range": 0.2, "pad_token_id": 1, **shared, **ENCODERS[kind], **changes}
    torch.manual_seed(0)
    model = auto.from_config(hf.AutoConfig.for_model(kind, **options))
    model.save_pretrained(folder)
    make_tokenizer(with_types=kind in ("bert", "albert")).save_pretrained(folder)
    return folder


def save_classifier(folder, base, config=None, task="SEQ_CLS", labels=("O", "B-X", "I-X")):
    """Returns the PEFT model."""
    auto = {
        "SEQ_CLS": hf.AutoModelForSequenceClassification,
        "TOKEN_CLS": hf.AutoModelForTokenClassification,
        "QUESTION_ANS": hf.AutoModelForQuestionAnswering,
    }[task]
    torch.manual_seed(2)
    model = auto.from_pretrained(base, id2label=dict(enumerate(labels)))
    adapted = tiny.trained(model, config or tiny.lora(), task=task)
    adapted.save_pretrained(folder)
    model.config.save_pretrained(folder)
    return adapted


def train(model, folder, config=None, seed=1, task="FEATURE_EXTRACTION"):
    """Give a model of sentence-transformers an adapter with noise in it, and save that."""
    config = config or tiny.lora()
    config.task_type = task
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        model.add_adapter(config)
    for parameter in model[0].parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save(str(folder), create_model_card=False)
    return model.eval()
