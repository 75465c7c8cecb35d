"""The argument parser that vLLM's example scripts import from this path."""

import argparse
import re
import sys
from typing import Any


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Reads `--max_tokens` as `--max-tokens`."""

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = sys.argv[1:] if args is None else args
        dashed = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in words]
        return super().parse_args(dashed, namespace)
