"""Check what the product relies on against the source of vLLM releases: those named, or else those that it knows."""

import sys

from tests.contract.claims import EXPECTED, broken_claims
from tests.contract.source import Source, fetch

failed = False
for release in sys.argv[1:] or EXPECTED["releases"]:
    broken = broken_claims(Source(fetch(release), release))
    print(f"vLLM {release}: {'these do not hold:' if broken else 'every claim holds.'}", *broken, sep="\n  ")
    failed |= bool(broken)
sys.exit(failed)
