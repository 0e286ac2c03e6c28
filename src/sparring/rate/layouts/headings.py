"""What the name of a leaderboard's column says about it."""

import re

from sparring.tables.summaries import is_summary_name

_FILLER = "(?:grand|sub|all|of|the|score|scores|models|agents|tasks|weighted|macro|micro)"
_SUMMARY = re.compile(rf"({_FILLER} )*(mean|average|avg|totals?|subtotal|sum|overall|median)( {_FILLER})*")
_PLACE = re.compile(r"((overall|average|avg|mean) )?(rank|ranking|position|place|pos)( ub)?")
_DETAIL = re.compile(
    r"id|index|column 1|unnamed 0|no|(params|parameters)( \w)?|size|likes|votes|downloads|year|n|count"
    r"|.*(std|stderr|stdev|std dev|std err|standard error|standard deviation|ci 95|95 ci)"
)
_OF_TASKS = re.compile(
    r"((n|no|num|number)( of)? )?((few ?)?shots?|samples|examples|questions|items|problems|instances|classes|weight)"
)
_DOWN = re.compile(r"(?i)[↓⬇⇩▼▾]|\$?\\downarrow\$?|(lower|less|smaller)[ _]+(is[ _]+|=[ _]*)?better")
_UP = re.compile(r"(?i)[↑⬆⇧▲▴]|\$?\\uparrow\$?|(higher|more|larger)[ _]+(is[ _]+|=[ _]*)?better")
# Terms of art count anywhere in a name. Plain words count only as what it measures.
_ERROR_TERMS = {
    "wer",
    "cer",
    "eer",
    "ppl",
    "perplexity",
    "nll",
    "bpb",
    "bpc",
    "rmse",
    "mse",
    "mae",
    "mape",
    "fid",
    "lpips",
    "smape",
    "mase",
    "crps",
}
_ERROR_WORDS = re.compile(
    "loss(es)?|errors?|err|regret|exploitability|toxicity|hallucinations?|failures?|distance|der|ter|ece|brier"
)
_OTHER_TERMS = {"latency", "throughput", "ttft", "rtf", "rtfx", "fps", "usd", "flops", "gflops", "params", "stderr"}
_OTHER_WORDS = re.compile(
    "costs?|price|speed|time|runtime|duration|seconds|secs?|ms|minutes|hours|tps|size|parameters|memory|v?ram|[mg]i?b|"
    "length|len|tokens|context|ctx|window|n|num|count|samples|votes|wins|draws|ties|games|battles|steps|epochs|date|"
    "episodes|rank|std|se|sem|sd|ci|var|variance|lower|upper|[gm]?macs|dim(ension)?s?|layers"
)
_SETTINGS = ("resolution", "temperature", "shots")  # as a whole name, unlike `coreference resolution`
_LEADING = ("n", "num", "std", "cost", "price", "loss", "error")
_UNIT = re.compile(r"(?i)[$€£#±]|/\s*(s|sec|h|\d*[km])\b|[ _]per[ _]|[(\[]\s*([kmbg]|[mµ]?s|min|h|w|k?wh)\s*[)\]]")


def is_summary(name: str) -> bool:
    """Whether it is called Total, Average or the like, and nothing more."""
    return bool(_SUMMARY.fullmatch(_words(re.sub(r"\(.*\)", "", name))))


def may_be_summary(name: str) -> bool:
    return is_summary_name(_words(name))


def is_place(name: str) -> bool:
    return name.strip() == "#" or bool(_PLACE.fullmatch(_words(name)))


def is_detail(name: str) -> bool:
    """Whether it is surely no score, as a row's number, a model's size or a standard error."""
    return bool(_DETAIL.fullmatch(_words(name)))


def is_about_tasks(name: str) -> bool:
    """Whether, beside the agents' columns, it is a task's size or setting. A model's name may hold any word."""
    return bool(_OF_TASKS.fullmatch(_words(name)))


def arrow(name: str) -> int:
    """1 if it says that higher is better, -1 if lower, and 0 if it does not say."""
    return -1 if _DOWN.search(name) else 1 if _UP.search(name) else 0


def suggests_error(name: str, *, plain_words: bool) -> bool:
    return bool(_ERROR_TERMS & {*_words(name).split()} or (plain_words and _ERROR_WORDS.fullmatch(_measure(name))))


def speaks_of_errors(caption: str) -> bool:
    """Whether a title or a note says that the table holds errors. A standard error is none."""
    plain = re.search(r"\b(error rates?|loss|regret|exploitability|latency)\b", _words(caption))
    return bool(arrow(caption) < 0 or plain or suggests_error(caption, plain_words=False))


def suggests_no_score(name: str, *, plain_words: bool) -> bool:
    """Whether it reads like a price, a speed, a size or a count."""
    if _OTHER_TERMS & {*_words(name).split()} or (plain_words and _words(name) in _SETTINGS):
        return True
    return plain_words and bool(_UNIT.search(_unmarked(name)) or _OTHER_WORDS.fullmatch(_measure(name)))


def _measure(name: str) -> str:
    """A name ends in what it measures, as `decode time (s)` and `error rate` do, unless it starts as `n_wins` does."""
    words = [word for word in _words(re.sub(r"[(\[].*", "", name)).split() if word not in ("rate", "ratio", "pct")]
    return "" if not words else words[0] if words[0] in _LEADING else words[-1]


def _unmarked(name: str) -> str:
    return _UP.sub("", _DOWN.sub("", name))


def _words(name: str) -> str:
    """In lower case, with one space between words and numbers, and no marks."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", _unmarked(name))
    return " ".join(re.findall(r"[^\W\d_]+|\d+", spaced.casefold()))
