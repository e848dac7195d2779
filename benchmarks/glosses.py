"""Short texts with labels: the definitions of nouns in WordNet 3.0 (Miller, 1995), by their subject."""

from pathlib import Path

import numpy as np

SUBJECTS = {"04": "act", "07": "attribute", "09": "cognition", "10": "communication"}
TEST_ROWS, TRAINING_ROWS = 250, 1000  # of each subject


def load(folder, subjects=SUBJECTS):
    """The training and test pairs (texts, labels), from the folder that holds data.noun."""
    found = {subject: [] for subject in subjects}
    for line in (Path(folder) / "data.noun").read_text().splitlines():
        if not line.startswith(" ") and (subject := line.split()[1]) in found:
            found[subject].append(line.partition("|")[2].split(";")[0].strip())
    generator = np.random.default_rng(0)
    texts = np.array([generator.permutation(own)[: TEST_ROWS + TRAINING_ROWS] for own in found.values()])
    parts = texts[:, TEST_ROWS:], texts[:, :TEST_ROWS]
    return [(part.ravel(), np.repeat(np.arange(len(part)), part.shape[1])) for part in parts]
