"""The English that triage looks for, by the name of its signal."""

import re


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{'|'.join(patterns)})(?!\w)".replace("'", "['\N{RIGHT SINGLE QUOTATION MARK}]?"), re.I)


OF_RESULTS = {  # a result gives the first that fits
    "outage": _any_of(
        r"rate.?limit(?:ed)?|too many requests|quota exceeded|timed out|time-?out ?error",
        r"internal server error|service (?:is )?unavailable|bad gateway|(?:http|status|code|error)\W{1,3}(?:429|5\d\d)",
        r"connection ?(?:error|refused|reset)|network (?:error|is unreachable)",
        r"malformed (?:response|reply)|context (?:length|window) exceeded|maximum context length",
    ),
    "tool error": _any_of(
        r"^\w*(?:error|exception)(?=:)",
        r"(?:invalid|missing|unexpected|unknown) (?:required |keyword )?(?:argument|parameter|tool|function|query)s?",
        r"no such (?:tool|function|file)|command not found|syntax error|no results found",
        r"unauthori[sz]ed|(?:permission|access) denied|authentication failed|invalid state",
    ),
}
OF_USERS = {
    "gave up": _any_of(
        r"i give up|i quit|forget (?:about )?it|i'm done with (?:this|you)",
        r"(?:speak|talk) (?:to|with) (?:a|an|your) (?:human|real person|person|manager|supervisor)",
        r"(?:transfer|connect) me (?:to|with)|get me a (?:human|manager|supervisor)",
    ),
    "complaint": _any_of(
        r"(?:this|that)(?: is|'s) (?:useless|ridiculous|unacceptable|not helpful|not helping)|waste of (?:my )?time",
        r"(?:really|very|so|quite|i'm|i am) (?:frustrat|disappoint)(?:ed|ing)",
        r"you(?:'re| are) not (?:helping|listening)",
    ),
    "correction": _any_of(
        r"i meant|not what i (?:asked|meant|said|wanted)|that(?: is|'s) (?:wrong|incorrect|not (?:right|correct))",
        r"you misunderstood|misunderstanding|let me (?:rephrase|clarify)|as i (?:already )?said|i already (?:said|told)",
        r"what do you mean|i don't understand|i'm confused|(?:can|could) you clarify",
    ),
    "thanks": _any_of(
        r"(?<!no )(?<!no, )thank(?:s| you)|i appreciate", r"that(?: is|'s) (?:perfect|great)|that work(?:s|ed)"
    ),
}
