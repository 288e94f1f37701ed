"""Marker strings that particular tools write. To support another tool, add its markers here."""

import re

# context -> meaning -> regular expression that must match the whole text
MARKERS = {
    "feature": {
        "decoy": r"REV__.*|DECOY_.*|rev_(sp|tr)\|.*",  # MaxQuant, OpenMS, FragPipe
        "contaminant": r"CON__.*|[Cc]ont(am)?_.*\d.*",  # MaxQuant, FragPipe, DIA-NN
        "counter": r"__\w+|N_(unmapped|multimapping|noFeature|ambiguous)",  # HTSeq, STAR
    },
    # In a table with a feature in each row, a + or TRUE in these columns marks the feature.
    "flag column": {
        "decoy": r"(?i)reverse|(is[ _])?decoy",
        "contaminant": r"(?i)(potential |is[ _])?contaminant",
        "only identified by site": r"(?i)only identified by site",
    },
    "column of features": {
        "description": r"(?i)description|symbol|gene.?(name|symbol)?|entrez.*|total|chr|start|end"
        r"|strand|(eff(ective)?.?)?length|(row )?(m/?z|rt|retention time)|base.?mean"
        r"|log2? ?f(old)?.?c(hange)?|p.?(value|adj)"
        r"|((razor \+ )?unique )?peptides( .*)?|mol\. weight.*|score|q.value|intensity|ibaq"
        r"|.*sequence (coverage|length).*|ms/ms count.*|number of proteins",
        "quantity": r"(?i)lfq intensity .+|.+ maxlfq intensity",  # preferred to raw intensities
    },
    # The measurement, among the numeric columns of a long table or of a file for one sample.
    "value column": {
        "quantity": r"(?i)(absorbance|reflectance|transmittance|intensity|tpm|c[tqpт]|npx|counts?"
        r"|value|expression|concentration|abundance)( ?[(\[].*)?"
    },
    "row": {
        "total": r"(?i)((grand|column) )?(totals?|summe?|somme|suma|totale|gesamt|mean|average"
        r"|mittelwert|moyenne|promedio):?",
        "statistic": r"(?i)sd|std|stdev|se|sem|cv|median|min|max|n|count",
        "limit": r"(?i)(plate |max |assay )?[lu]?lo[dq]|missing data freq\.?|normali[sz]ation"
        r"|(detection|quantification) limit|limit of \w+",  # Olink
    },
    "type row": {"nominal": "d|discrete", "other": "c|continuous|s|string|text|t|time"},  # Orange
    "flag row": {"label": "c|class", "no feature": "m|meta|i|ignore|w|weight"},
    "cell": {
        "true": r"(?i)true|wahr|vrai|verdadero|vero|verdadeiro|waar|истина|yes|ja|oui|s[ií]",
        "false": r"(?i)false|falsch|faux|falso|onwaar|ложь|no|nein|nee|non",
        "never crossed": r"(?i)undet(\.|ermined)?|no ?(c[tq]|amp\w*)|unbestimmt|indéterminé",
        "below": r"(?i)(<=?|≤|below) ?[^\W\d][\w .]*|n[./]? ?d\.?|n\.n\.|b?l?lo[dq]|b[dq]l|blq"
        r"|(not |un|non-?)detect(ed|able)?|oor ?<",
        "above": r"(?i)(>=?|≥|above) ?[^\W\d][\w .]*|ulo[dq]|ovrflw|overflow|saturated|oor ?>",
    },
}
# A serial monitor's time stamp at the start of a line: Arduino's, PlatformIO's and Tera Term's.
TIME_STAMP = re.compile(r"^()(?:[\d:]{8}\.\d+ -?>|\[[-\d :]{8,19}\.\d+\]) ?", re.MULTILINE)

_COMPILED = {
    context: [(meaning, re.compile(pattern)) for meaning, pattern in patterns.items()]
    for context, patterns in MARKERS.items()
}


def match_marker(context: str, text: str) -> str | None:
    """Return the meaning of `text` in `context`, or None if it is not a marker."""
    return next((meaning for meaning, form in _COMPILED[context] if form.fullmatch(text)), None)
