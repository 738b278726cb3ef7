#!/bin/sh
# Writes 0.1.0.tar.xz with the code of that release: PYTHON=... make.sh CHECKOUT_OF_e414b02
# It is an archive because each record lists all 2,718 case ids.
set -eu
release=$(cd "$1" && pwd) here=$(cd "$(dirname "$0")" && pwd) work=$(mktemp -d)
cd "$work"
mkdir -p site lab tests/released
cp "$here/card.py" tests/released
# Nothing in the fixtures names the machine that wrote them.
cat > site/sitecustomize.py <<END
import platform
platform.node, platform.release = lambda: "lab-1", lambda: "6.8.0"
END
export PYTHONPATH="$release:$work:$work/site"
cat > lab/scope.toml <<END
reason = "A small fixture"
cases = ["swiglu/every_value/*"]
END
cat > lab/waivers.toml <<END
[[waiver]]
case = "swiglu/every_value/dtype=float32*"
status = "failed"
backend = "*"
driver = ">=2.0,<2.1"
owner = "kernel-team"
ticket = "LAB-7"
reason = "The vendor has confirmed a fix"
expires = 2099-01-01
END
backend=tests.released.card:Acme
night() {
    LAB_DRIVER=$1 "$PYTHON" "$release/ci/nightly.py" run --state lab --lock lock --backend $backend \
        -- --case 'swiglu/every_value/*'
}
night 1.0 || test $? = 3
"$PYTHON" "$release/ci/nightly.py" promote --state lab
night 2.0
"$PYTHON" -m conformance signoff --baseline lab/baseline --candidate lab/latest/run --out rejected || test $? = 1

# torch's `_int_mm` gives garbage here, which this release called `degraded`.
LAB_DRIVER=1.0 "$PYTHON" -m conformance run --backend $backend --case 'matmul/scaled_one_term/*' --out garbage

LAB_DRIVER=1.0 "$PYTHON" -m conformance run --backend $backend --area swiglu --out killed &
until grep -qs '^{"case"' killed/journal.jsonl; do sleep 0.01; done
kill -KILL $!
wait

tar -cJf "$here/0.1.0.tar.xz" --owner=0 --group=0 --numeric-owner --exclude='*.log' --exclude=allure-results \
    lab rejected garbage/results.json killed/journal.jsonl
cd / && rm -r "$work"
