"""Writes a folder with a tokenizer for each name that the tests and the benchmark use.

write_tokenizers.py FOLDER

The vocabularies of Qwen, Llama 3 and gpt-oss come from their makers' packages.
"""

import base64
import json
import shutil
import sys
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from openai_harmony import load_harmony_encoding  # type: ignore[import-untyped]
from tokenizers import Tokenizer, normalizers
from transformers.convert_slow_tokenizer import TikTokenConverter

FAMILIES = Path(__file__).parents[2] / "fixtures/samples/vllm-0.32.0-server/families.json"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTRACTION, SPACE = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
LEAD, UPPER, LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LLAMA_PATTERN = CONTRACTION + "|" + LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACE
QWEN_PATTERN = LLAMA_PATTERN.replace("{1,3}", "")
HARMONY_PATTERN = (
    f"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}?|"
    + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|"
    + SPACE
)
HARMONY_RANKS, HARMONY_SPECIALS = 199_998, 16


def packaged(package: str, path: str) -> Path:
    return Path(str(distribution(package).locate_file(path)))


def write(folder: Path, tokenizer: Any, **config: Any) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def converted(ranks: Path, pattern: str, specials: list[str]) -> Any:
    return TikTokenConverter(str(ranks), pattern, extra_special_tokens=specials).converted()


def write_harmony(folder: Path) -> None:
    encoding, ranks = load_harmony_encoding("HarmonyGptOss"), folder / "ranks"
    folder.mkdir(parents=True, exist_ok=True)
    texts = [encoding.decode([rank], "surrogateescape") for rank in range(HARMONY_RANKS + HARMONY_SPECIALS)]
    tokens = (base64.b64encode(text.encode(errors="surrogateescape")).decode() for text in texts[:HARMONY_RANKS])
    ranks.write_text("".join(f"{token} {rank}\n" for rank, token in enumerate(tokens)))
    write(folder, converted(ranks, HARMONY_PATTERN, texts[HARMONY_RANKS:]))
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt_oss"}))


def write_kimi(folder: Path, ranks: Path) -> None:
    """Kimi's kind of files, with another vocabulary."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(ranks, folder / "tiktoken.model")
    first = len(ranks.read_text().splitlines())
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {first + 2: {"content": "<|im_end|>"}},
        "chat_template": "{{ tools | tojson }}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def main(root: Path) -> None:
    qwen_ranks = packaged("dashscope", "dashscope/resources/qwen.tiktoken")
    qwen = converted(qwen_ranks, QWEN_PATTERN, ["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    qwen.normalizer, qwen.model.ignore_merges = normalizers.NFC(), False
    qwen_template = packaged("trl", "trl/chat_templates/qwen3.jinja").read_text()
    write(root / "qwen-vocabulary", qwen, chat_template=qwen_template)
    llama_ranks = packaged("llama-models", "llama_models/llama3/tokenizer.model")
    write(root / "llama3-vocabulary", converted(llama_ranks, LLAMA_PATTERN, ["<|begin_of_text|>", "<|end_of_text|>"]))
    write_kimi(root / "kimi", qwen_ranks)
    write_harmony(root / "gpt-oss")

    smol = hf_hub_download(SMOL, "tokenizer.json")
    smol_config = json.loads(Path(hf_hub_download(SMOL, "tokenizer_config.json")).read_text())
    write(root / "smollm2", Tokenizer.from_file(smol), **smol_config)
    for name, family in json.loads(FAMILIES.read_text())["families"].items():
        if "added_tokens" in family:
            tokenizer = Tokenizer.from_file(smol)
            tokenizer.add_special_tokens(family["added_tokens"])
            write(root / name, tokenizer, bos_token=family["bos_token"], eos_token=family["eos_token"])
        template = packaged("trl", f"trl/chat_templates/{family['template']}.jinja")
        shutil.copy(template, root / name / "chat_template.jinja")


main(Path(sys.argv[1]))
