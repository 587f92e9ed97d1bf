"""Writes this folder's tables: the click log of an invented shop, and judgments of its results.

The shop's present ranker favours cheap products, and shoppers look mostly at the top of the page.
What they want is a product that matches their words, from a good brand, with good reviews.
"""

import csv
import random
from pathlib import Path

COLOURS = ["red", "blue", "green", "black", "white"]
THINGS = ["kettle", "lamp", "chair", "rug", "mug", "clock"]
BRANDS = {"Aldra": 0.8, "Borrel": 0.3, "Cemo": 0.0, "Dunwick": -0.6}
PAGE = 8

rng = random.Random(0)


def product(number):
    return {
        "product": f"p{number}",
        "title": f"{rng.choice(COLOURS).title()} {rng.choice(THINGS)}",
        "brand": rng.choice(list(BRANDS)),
        "price": round(rng.lognormvariate(3, 0.5), 2),
        "stars": round(rng.uniform(2, 5), 1),
    }


def grade(query, item):
    colour, thing = (word in item["title"].lower().split() for word in query.split())
    merit = 1.5 * thing + colour + BRANDS[item["brand"]] + 0.4 * (item["stars"] - 3.5)
    return sum(merit + rng.gauss(0, 0.3) > step for step in (1.2, 2.2))


def soiled(rows):
    """With row numbers, some stars left blank, and some queries in capitals."""
    dirt = random.Random(1)
    for number, row in enumerate(rows):
        stars = "" if dirt.random() < 0.03 else row["stars"]
        query = row["query"].title() if dirt.random() < 0.2 else row["query"]
        yield {"row": number, **row, "stars": stars, "query": query}


def write(name, searches, catalogue, is_log=True, is_dirty=False):
    rows = []
    for search in searches:
        query = f"{rng.choice(COLOURS)} {rng.choice(THINGS)}"
        chances = [1 + 4 * (query.split()[1] in item["title"]) for item in catalogue]
        found = {item["product"]: item for item in rng.choices(catalogue, chances, k=3 * PAGE)}
        page = sorted(list(found.values())[:PAGE], key=lambda p: p["price"] * rng.uniform(1, 2))
        for position, item in enumerate(page, 1):
            outcome = {"label": grade(query, item)}
            if is_log:
                chance = (0.05, 0.5, 1)[outcome["label"]] / position**0.7
                outcome = {"position": position, "label": int(rng.random() < chance)}
            rows.append({"search": search, "query": query, **item, **outcome})
    if is_dirty:
        rows = list(soiled(rows))
    with Path(__file__).with_name(name).open("w", newline="") as file:
        table = csv.DictWriter(file, rows[0], lineterminator="\n")
        table.writeheader()
        table.writerows(rows)


if __name__ == "__main__":
    products = [product(number) for number in range(70)]
    write("monday.csv", range(200), products[:60])
    write("tuesday.csv", range(200, 280), products, is_dirty=True)
    write("valid.csv", range(280, 320), products[:60], is_log=False)
    write("judged.csv", range(320, 380), products, is_log=False)
