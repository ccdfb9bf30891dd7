"""Recognises a secret by the name beside it, or by its own shape.

In doubt a value is a secret, since the ranks still get it. But runs that differ only in a hidden value count as
repeats, so a number or a short word under a name that may mean something else stays.
"""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple


class Span(NamedTuple):
    start: int
    end: int
    name: str


# Names, matched once their words are in lower case and joined by _.

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PASSWORD = re.compile(r"passw(or)?d|passphrase|(^|_)(secrets?|pwd)(_|$)|secret$")
_CREDENTIAL = re.compile(
    r"(token|credentials?|(api|access|account|auth|private|secret)_?(keys?|tokens)|conn(ection)?_?str(ing)?)$"
    r"|(^|_)(authorization|bearer|cookie|creds|dsn|jwt|sas|webhook(_url)?)$"
    r"|(openai|anthropic|claude|gemini|cohere|mistral|groq|azure|aws|gcp|google|wandb|comet|neptune|mlflow|hf|hub"
    r"|huggingface|github|gitlab|slack|ssh|license|encryption|signing|master|app|client)_?keys?$"
    r"|(^|_)(hf|hub|huggingface|github|gitlab|slack|wandb|bearer|refresh)_?tokens$"
    r"|(^|_)(db|database|redis|smtp|proxy|admin|user|login|basic|github|gitlab)_(pass|pw|pat|auth)$"
)
_AMBIGUOUS = re.compile(r"_key$|(^|_)(auth|pass|pat|pw|sig|signature)$")  # --attn_key fused, --num_pass 4
_SETTING = re.compile(r"[-+]?(\d{1,7}|\d*\.\d+)(e[-+]?\d+)?|(?=.{1,16}$)[A-Z]?[a-z]+([_/-][a-z]+)*|[a-z]{1,4}\d\d?")
_ALWAYS = re.compile(r"(^|_)(SECRET_ID$|TOKEN_PER_)|(?i:passw(or)?d$)")
_IN_A_VARIABLE = re.compile(r"(^|_)(TOKEN|CREDENTIALS?)_")  # HF_TOKEN_WRITE is one, and token_budget is not
_ORDINARY = re.compile(
    r"_(file|path|dir|name|id|type|len|length|size|limit|count|budget|prompt|env|var)$"  # about a secret
    r"|(^|_)(no|disable|enable|per)_"
    r"|(^|_)(eos|bos|eot|eod|pad|unk|sep|cls|mask|image|video|audio|special|start|stop|end|first|last|next|new|max|min"
    r"|num|prefix|suffix|placeholder|initializer|trigger|class|sub)_?token$"
    r"|(^|_)(sort|sorting|group|order|index|primary|foreign|partition|join|cache|dict|json|jsonl|config|column|field"
    r"|text|content|label|labels|input|inputs|output|target|source|prompt|question|answer|response|completion|messages?"
    r"|chosen|rejected|image|video|audio|caption|feature|data|dataset|split|metric|monitor|loss|reward|score|model"
    r"|state|checkpoint|ckpt|weights?|ema|obs|action|rng|prng|random|query|dim|id|public|topology)_key$"
    r"|(^|_)(first|second|single|one|two|multi|forward|backward|low|high|band)_pass$"
)


@functools.lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """`name` is a variable's, a flag's or a key's, in any of the usual spellings."""
    words = _words(name)
    if _ORDINARY.search(words):
        return bool(_ALWAYS.search(name))
    return _is_certain(name) or bool(_AMBIGUOUS.search(words))


def is_setting(name: str, value: str) -> bool:
    """A number or a short plain word, under a secret name that has other meanings too. A variable's name has none."""
    return bool(_SETTING.fullmatch(value)) and not (name.rpartition(".")[2].isupper() or _is_certain(name))


def _is_certain(name: str) -> bool:
    return _is_password_name(name) or bool(_CREDENTIAL.search(_words(name)) or _IN_A_VARIABLE.search(name))


def takes_several(flag: str) -> bool:
    return is_secret_flag(flag) and _words(flag).endswith(("keys", "tokens", "secrets", "passwords"))


def hides_number(name: str, number: str) -> bool:
    """Whether even this number is a secret under this secret name. `token=17` in a log or a config is an index."""
    if number.isdecimal() and len(number) >= 8:
        return True
    return name.rpartition(".")[2].isupper() or name.startswith("-") or _is_password_name(name)


def _is_password_name(name: str) -> bool:
    return bool(_PASSWORD.search(_words(name.rpartition(".")[2])))


def is_secret_flag(word: str) -> bool:
    return bool(re.fullmatch(r"--?[A-Za-z][\w.-]*", word)) and (word == "--key" or is_secret_name(word))


def is_flag(word: str) -> bool:
    return bool(re.fullmatch(r"--[A-Za-z][\w.-]*(=.*)?|-[A-Za-z-]", word, re.DOTALL))


def is_blank(value: str) -> bool:
    """It says that there is no secret, or where to find it."""
    return bool(re.fullmatch(r"|true|false|none|null|\?\?\?|\$\{.*\}|<secret \w+>", value, re.IGNORECASE))


def _words(name: str) -> str:
    return "_".join(_WORD.findall(name)).lower()


# Text. Every repetition is bounded or anchored, since all that a rank prints passes through here.

_SHAPES = re.compile(
    r"\b(?P<token>hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
    r"|xox[a-z]-[\w-]{20,}|AIza[\w-]{35}|eyJ[\w-]{8,4096}\.[\w-]{8,}\.[\w-]{8,})"
    r"|(?P<pem>-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?:(?s:.{1,8192}?)-----END [A-Z ]{0,20}PRIVATE KEY-----"
    r"|(?:(?:\s|\\n){1,8}[A-Za-z0-9+/=]{16,8192}){1,128}))"  # or its start, where a message was cut short
    # A URL's login. Its password may hold / and @, but what follows a host's colon is a port.
    r"|://(?P<login>[^/\s@:'\"\[]{0,256}:(?!\d+[/?,])(?:(?!://)[^\s'\"]){1,512}|[^/\s@'\"]{1,512})@"
    r"|(?:\b(?:Bearer|(?i:authorization)['\"]?[:=] ?['\"]?\w+)) (?P<header>[\w.~+/=-]{8,})"
    r"|\b(?:wandb login(?: --\w+){0,3}|curl [^\n|;]{0,256}?(?:-u|--user)) ['\"]?(?P<argument>[^\s'\";&$-][^\s'\";&]+)"
    r"|(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/(?P<webhook>[\w/-]+)"
)
_NAME = re.compile(  # and what leads from it to a value, in a URL, JSON, YAML, Python or a line of shell
    r"(?<![\w.-])(?P<name>(?P<flag>-)?[\w.-]{1,100}+)"
    r"(?=(?P<link>\\?['\"]?(?: ?= ?(?=\\?['\"])|=(?!=)| {1,40}= +| {0,40}: *\[?"
    r"|(?(flag)(?:, *|[ \t]+(?:\\\n\s*)?)|(?!)))))"
)
_QUOTED = re.compile(
    r"""'((?:'"'"'|'\\''|\\.|[^'\\\n]){0,4096})'|'([^'\n]{0,4096})'|"((?:\\.|[^"\\\n]){0,4096})"|"""
    r"""\\"(.{0,4096}?)\\"|(?<==)\{([^}\n]{0,4096})\}"""  # JSON within a line of shell; ODBC's braces
)
_IN_A_URL, _IN_A_LIST = re.compile(r"[^\s'\"&#<>]{1,4096}"), re.compile(r"[^\s'\",\]}]{1,4096}")
_IN_A_LINE, _IN_A_CONNECTION_STRING = re.compile(r"(?:\\[ ;]|[^\s'\";]){1,4096}"), re.compile(r"[^;'\"\n]{1,512}(?=;)")
_NEXT_WORD = re.compile(r"""['"]?(?:, ?| +)['"]?([\w/+][\w/+=.~-]{0,4096})""")
_CODE = re.compile(r"[A-Za-z_.]{1,7}$|[a-z_]+[._][a-z_.]+$|[\w.]*[(\[{]")  # after `token = ` in a quoted line of source
_REFERENCE = re.compile(r"\\?(\$[A-Z_][A-Z\d_]*$|\$[({]|`)")  # to a variable or a command of the shell
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?\w{0,3}")
_ASSIGNMENT = re.compile(r"""\+{0,2}([\w.-]+)=(?:(['"])(.*)\2|(.*))""", re.DOTALL)


def secrets_in_text(text: str) -> Iterator[Span]:
    for found in _NAME.finditer(text):
        if span := _value_after(found):
            yield span
            while takes_several(span.name) and (more := _NEXT_WORD.match(text, span.end)):
                yield (span := Span(*more.span(1), span.name))
    for found in _SHAPES.finditer(text):
        yield Span(*found.span(found.lastindex or 0), "credential")


def secrets_in_argument(text: str) -> Iterator[Span]:
    """In one word of a command line, a value reaches to the end, whatever it holds."""
    found = _ASSIGNMENT.fullmatch(text)
    if found and (is_secret_name(found[1]) or is_secret_flag(found[1])):
        part = 3 if found[2] else 4
        is_shell = re.fullmatch(r"[A-Z\d_]+", found[1]) and re.search(r"\s|^\$", found[0].partition("=")[2])
        if not is_shell and not is_blank(found[part]) and not is_setting(found[1], found[part]):
            yield Span(*found.span(part), found[1])
    yield from secrets_in_text(text)


def _value_after(found: re.Match[str]) -> Span | None:
    text, name, link = found.string, found["name"], found["link"].strip("\\'\"[ \t\n")
    before, start = text[max(0, found.start() - 1) : found.start()], found.end("link")
    in_url = before in ("?", "&") and link == "="
    if not (is_secret_name(name) or is_secret_flag(name) or (in_url and name == "key")):
        return None

    if quoted := _QUOTED.match(text, start):
        start, end = quoted.span(quoted.lastindex or 0)
    else:
        bare = before == ";" and not name.isupper() and _IN_A_CONNECTION_STRING.match(text, start)
        bare = bare or (_IN_A_URL if in_url else _IN_A_LIST if link in (":", ",") else _IN_A_LINE).match(text, start)
        value = bare[0].rstrip(",)]}\\") if bare else ""
        is_prose = link == ":" and ((value.isalpha() and len(value) < 8) or value.startswith(("{", "//")))
        is_figure = len(value) < 12 and _NUMBER.fullmatch(value) and not in_url
        is_code = found["link"].endswith("= ") and _CODE.match(value)
        if is_prose or is_code or (is_figure and not hides_number(name, value)):
            return None
        end = start + len(value)
    value = text[start:end]
    if is_setting(name, value) and not in_url:
        return None
    if is_blank(value) or value == "<secret" or _REFERENCE.match(value) or (link != "=" and is_flag(value)):
        return None
    return Span(start, end, name)
