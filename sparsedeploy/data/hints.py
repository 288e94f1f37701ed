"""Roles that column names suggest. A role is assigned only if the values agree."""

import re
from functools import lru_cache

SUBJECT, SAMPLE, RECORDING, CODE, TIME = "subject", "sample", "recording", "code", "time"
BATCH, COUNT = "batch", "count"
NAMING_HINTS = SUBJECT, SAMPLE, RECORDING, CODE

_NUMBER = "id|no|nr|num|number|name|code|index|idx|nummer|n[uú]m[eé]ro"
_HINTS = {
    SUBJECT: r"(subject|subj|user|patient|participant|person|volunteer|donor|individual|animal"
    rf"|mouse|rat|proband|teilnehmer|sujet|sujeto|paciente|paziente) ?({_NUMBER})?",
    SAMPLE: r"(sample|specimen|record|row|case|observation|obs|serial|muestra|[eé]chantillon)"
    rf" ?({_NUMBER})?|unnamed \d+|id|idx|index|name|nr|uuid|(lfd )?(nr|nummer)|n[uú]m[eé]ro|",
    RECORDING: rf"(recording|session|trial|series|segment|take|file|aufnahme) ?({_NUMBER})?",
    BATCH: rf"(study|batch|site|cent(er|re)|cohort|hospital|plate|lot|data ?set) ?({_NUMBER})?",
    COUNT: rf"(.* )?(counter|seq|sequence)( {_NUMBER})?|(packet|package|frame) ?({_NUMBER}|count)?",
    CODE: r".* (id|uuid|nr)|(.* )?barcode|accession",
    TIME: r"((unix|elapsed|loc(al)?|utc|sensor|device|host|phone|system|sample|start) )*(t|time"
    r"|ts|(date|time) ?(time|stamp)|date|datum|fecha|zeit(stempel)?|uhrzeit|temps|tiempo|tempo"
    r"|tijd|время|时间|時間|year|jahr|month|day|epoch|elapsed|millis|micros|ms|sec|seconds)"
    r"( (elapsed|utc|in|[mµunk]?s|secs?|(milli|micro|nano)?seconds|millis|min|h|\d+))*",
}
_HINT_PATTERNS = {hint: re.compile(pattern) for hint, pattern in _HINTS.items()}
DATE = re.compile(
    r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}\b.*|\d{4}-\d\d-\d\dT.*|\d{1,2}:(\d\d\b|\d:\d+:\d).*"
    r"|\d{1,2}\.?[ -][^\W\d]{3,9}[ -]\d{2,4}\b.*|[^\W\d]{3,9} \d{1,2}, \d{4}\b.*"
)
# Weaker than the TIME hint: `gyro_time` and `uptime` are clocks, but `reaction time` is not.
TIME_WORD = re.compile(r"(time|zeit|stamp|stempel|\bticks?|\bclock|\bepoch|\bts)\b")
FOLLOW_UP = re.compile(
    r"(fu ?|os |pfs |dfs |rfs |event )?time( (in )?(days|weeks|months|years))?"
    r"|.*(survival|follow ?up).*|(os|pfs|dfs|rfs) (days|months|years)|(time|days|months) to .+"
)
SPECTRAL_AXIS = re.compile(
    r"wave ?(length|number)|wellenl|raman shift|chemical shift|spectral axis|^(nm|cm 1|1 cm|m z|mz"
    r"|wave|energy k?ev|lambda|ppm|pixel|2 ?theta|freq(uency)?( k?hz)?)$"
)
FEATURE_KEY = re.compile(
    r"(target|gene|transcript|probe|assay|analyte|detector|feature|variable|protein|metabolite"
    r"|compound|marker|biomarker|taxon|otu) ?(name|id|symbol)?"
)
SENSOR_COLUMN = re.compile(r"(?i)sensor[ _]?(name|type|id)?")
SENSOR_NAME = re.compile(
    r"(?i)(?<![a-z])((linear|total|raw)[ _]?)?(acc(e|l|el(erometer|eration)?)?|gyr(o|oscope)?"
    r"|gravity|mag(n|net|netometer)?|orientation|baro(meter)?|ppg|bvp|ecg|eda|emg)(uncalibrated)?"
    r"([-_ ]?[xyz])?(?![a-z])"
)
AXIS_NAME = re.compile(r"(?i)(?<![a-z])(acc|gyro?|mag|a|g)?[xyz](?![a-z])")


def split_words(name: str) -> str:
    """Normalize `MouseID` and `mouse_id` to `mouse id`."""
    return " ".join(re.findall(r"[A-Z]+\d*(?![a-z])|[^\W_][^\W_A-Z]*", name)).lower()


@lru_cache(maxsize=4096)
def get_name_hint(name: str) -> str | None:
    words = split_words(name)
    if name in ("No.", "#") or (name and not words) or name == "T":  # T is a temperature
        return SAMPLE if name in ("No.", "#") else None
    return next((hint for hint, form in _HINT_PATTERNS.items() if form.fullmatch(words)), None)
