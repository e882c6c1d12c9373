"""Find the names in a list that are nearly the same, by the cosine of their TF-IDF vectors.

python examples/match_names.py [NAMES]      # a UTF-8 file with a name on each line

With no file, it takes some 30,000 names of Unicode's characters.
"""

import sys
import unicodedata
from pathlib import Path

from sklearn.feature_extraction.text import TfidfVectorizer

import warpfit as wf

if len(sys.argv) > 1:
    lines = Path(sys.argv[1]).read_text(encoding="utf-8-sig").splitlines()
else:
    lines = [unicodedata.name(chr(code), "") for code in range(0x20000)]
    lines = [line for line in lines if not line.startswith(("CJK", "HANGUL"))]
names = sorted({line.strip() for line in lines} - {""})

# Runs of three letters survive most typing errors. Each row has length 1.
vectors = TfidfVectorizer(analyzer="char", ngram_range=(3, 3)).fit_transform(names)

# Nearly all pairs share some run, so the full product would be dense. One match is the name
# itself.
similar = wf.spgemm(vectors, vectors.T, top_k=4, threshold=0.7, device="auto").tocoo()
pairs = {
    (names[min(i, j)], names[max(i, j)]): cosine
    for i, j, cosine in zip(similar.row, similar.col, similar.data, strict=True)
    if i != j
}
print(f"{len(names):,} names, {len(pairs):,} similar pairs. The closest:")
for (first, second), cosine in sorted(pairs.items(), key=lambda pair: -pair[1])[:10]:
    print(f"{cosine:.3f}  {first}  |  {second}")
