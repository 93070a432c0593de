"""A fake vLLM 0.26 for fast tests and injected faults. It logs as the captured logs do.

FAKE_STATE   a folder where servers record their boots and the GPUs that they hold
FAKE_FAULTS  JSON: [{"when": {flag: value}, "boots": [numbers], "do": fault}], as in faults.py
FAKE_CHAOS   the chance that a boot meets a random fault
FAKE_STEP    seconds for one token
FAKE_BOOT    seconds for one boot
"""
