"""Times the yake package on pooled texts, for graphs_from_text_speed.py."""

import json
import sys
from functools import partial
from pathlib import Path

import yake
from timing import measure


def keywords(pools):
    extractor = yake.KeywordExtractor(n=1, top=25, window_size=2)
    return [word.lower() for pool in pools for word, _ in extractor.extract_keywords(pool)]


inputs = json.loads(Path(sys.argv[1]).read_bytes())
print(json.dumps([measure(partial(keywords, pools), warm_up=False) for pools in inputs]))
