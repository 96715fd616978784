"""Times everything on this Python's Spark, then rewrites docs/benchmark-matrix.md and its chart."""

import json

from benchmarks.harness import Bench
from benchmarks.matrix import page, rows, whole_jobs
from benchmarks.matrix.shapes import SHAPES

bench = Bench(__doc__)
spark = bench.session()
platform = f"Spark {'.'.join(spark.version.split('.')[:2])}{' Connect' * bench.options.connect}"
file = page.RESULTS / f"{platform.lower().replace(' ', '-')}.json"
page.RESULTS.mkdir(exist_ok=True)
results = json.loads(file.read_text()) if file.exists() else {}


def wanted(name, quick):
    only = bench.options.only
    return any(word in name for word in only) if only else quick or not bench.options.quick


def record(found):
    for row in found:
        results[f"{row['work']}; {row['input']}"] = row = {"platform": platform, **row}
        print(page.line_of(row), flush=True)
        lines = (f"{json.dumps(key)}: {json.dumps(own)}" for key, own in results.items())
        file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


rows.warm_up(spark)
for shape in SHAPES:
    if wanted(shape.name, shape.quick):
        record(rows.on_shape(spark, shape))
if wanted("streams", False) and not bench.options.connect:
    record(whole_jobs.streams(spark))
spark.stop()
if wanted("cold", False) and not bench.options.connect:
    record(whole_jobs.cold_starts())
page.write()
