"""Writes dates/train.csv and dates/validation.csv: dates as people write them, each with its ISO form."""

import csv
import random
from datetime import date, timedelta
from pathlib import Path

SPELLINGS = ["%B %d, %Y", "%d %B %Y", "%A, %d %b %Y", "%d.%m.%Y"]

rng = random.Random(0)
days = [date(1950, 1, 1) + timedelta(number) for number in rng.sample(range(30_000), 2064)]
Path("dates").mkdir(exist_ok=True)
for split, its_days in (("train", days[64:]), ("validation", days[:64])):
    with open(f"dates/{split}.csv", "w", newline="") as file:
        rows = [(day.strftime(rng.choice(SPELLINGS)), day.strftime("%Y - %m - %d")) for day in its_days]
        csv.writer(file).writerows([("source", "target"), *rows])
