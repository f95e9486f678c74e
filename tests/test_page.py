"""A report's page, in a real browser."""

import json
import re
import shlex
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from conftest import A6000, FLAT, LIVE, program
from reference import random_requests
from report_cases import few_figures

import simlab

NASTY = '=1+1 </script><script>alert(1)</script> <img src=x onerror=alert(2)> it\'s $(touch x) "5%" & \\ 漢'
GRIDS = ["confidence:threshold=0.1..0.9..0.2,max=2/4/8", "heuristic:start=1/3", "cost-aware:power=1,max=8"]
PROFILE = """
draft_ms = 1.0
target_ms = 10.0
round_overhead_ms = 0.4
signal_ms = 0.05
backlog_ms = 0.3
context_tokens = 20
verify_context_ms = 0.01
draft_context_ms = 0.002
verify_ms = {2 = 9.9, 4 = 11.0, 8 = 17.0}
catchup_ms = {4 = 1.2}
batch = {4 = {draft_ms = 1.3, target_ms = 12.0, verify_ms = {2 = 14.0, 4 = 19.0}}, 16 = {target_ms = 21.0}}
"""
POLICY = f"""
import simlab

class Mine(simlab.Policy):
    {NASTY!r}
    length = simlab.param(2, {NASTY!r})

    def limit(self, draft):
        return self.length + draft.start % 2
"""
EAGLE = "smollm2-135m-eagle3"
COSTS = ("draft_ms", "target_ms", "verify_token_ms", "overhead_ms")


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("it's a page")
    header, requests = random_requests(0, count=12)
    for index, request in enumerate(requests):
        pieces = [f"{NASTY}\n" if place % 3 else "\n" for place in range(len(request["output"]))]
        request |= {"id": f"{NASTY}{index}", "group": ["plain", NASTY][index % 2], "text": pieces}
    names = {"target": NASTY, "drafter": NASTY, "token_text": dict.fromkeys(range(6), "<b>")}
    simlab.Trace.from_requests(header | names, requests).save(folder / "t.parquet")
    (folder / "p.toml").write_text(f"source = {json.dumps(NASTY)}\n{PROFILE}")
    (folder / "my.py").write_text(POLICY)
    (folder / "e.toml").write_text(
        f"title = {json.dumps(NASTY)}\nhardware = '{A6000}'\n"
        f"[[traces]]\npath = 't.parquet'\ndataset = {json.dumps(NASTY)}\nhardware = ['p.toml', '{A6000}']\n"
        f"policies = {json.dumps([*GRIDS, 'my.py:Mine:length=1/3'])}\n"
        f"[[traces]]\npath = '{LIVE}'\nschedule = 'async'\npolicies = 'static:k=2'\n"
    )
    with pytest.MonkeyPatch.context() as patch:
        few_figures(patch, 2)
        return simlab.report(folder / "e.toml", folder / "out", run_code=True, full=True)


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with api.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=program("chromium", "chromium-browser", "google-chrome"), args=quiet
        )


@pytest.fixture
def visit(browser):
    """Opens a page. Afterwards, it must have logged nothing, run no user's script and fetched nothing."""
    page, faults = browser.new_page(), []
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("dialog", lambda dialog: faults.append("a script ran"))
    page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))

    def visit(path, place="case-1", width=1280, height=800):
        page.set_viewport_size({"width": width, "height": height})
        page.goto(f"{path.as_uri()}#{place}" if place else path.as_uri())
        page.locator(f"#{place}" if place else "main").wait_for()
        return page

    yield visit
    page.close()
    assert [fault for fault in faults if not fault.startswith("data:")] == []


def shown(explorer):
    """Each setting that the explorer lists, with its speedup and the text that shows it."""
    rows = explorer.locator("[data-policy]").evaluate_all(
        "all => all.map(one => [one.dataset.policy, one.dataset.value, (one.querySelector('.number') ?? one).textContent])"
    )
    for _, value, text in rows:
        assert float(text.partition("\N{MULTIPLICATION SIGN}")[0]) == pytest.approx(float(value), rel=5e-3)
    return {spec: float(value) for spec, value, _ in rows}


def command_of(explorer):
    return explorer.locator(".command code").text_content()


def assert_repeats(explorer, run):
    """The printed command gives every figure of the explorer."""
    explorer.locator("details.methods").evaluate(
        "list => list.open || new Promise(done => { list.ontoggle = done; list.open = true })"
    )
    words = shlex.split(command_of(explorer))
    assert words[:2] == ["simlab", "sweep"]
    assert shown(explorer) == pytest.approx(
        {row["policy"]: row["speedup"] for row in run.json(*words[1:])["rows"]}, rel=1e-5
    )


def test_each_control_gives_the_figures_of_a_sweep(report, visit, run):
    explorer, folder = visit(report).locator("#case-1 .explorer"), report.parents[1]
    policies, seen = ["static:k=1..16", *GRIDS[:2], f"{folder / 'my.py'}:Mine:length=1/3"], []
    stated = {"hardware": folder / "p.toml"}

    def check():
        table = simlab.sweep(folder / "t.parquet", policies, **stated, skip_unanswerable=True)
        for row in simlab.best(table if seen else table.query("role == 'static'")).itertuples():
            best = explorer.locator(f".best-{row.role}")
            assert best.inner_text().startswith(f"{row.speedup:#.3g}"), stated
            assert table.set_index("policy")["speedup"][best.get_attribute("data-policy")] == pytest.approx(row.speedup)
        assert_repeats(explorer, run)
        seen.append(explorer.locator("path.of-static").get_attribute("d"))

    check()
    for name, value in zip(COSTS, (2.6, 24, 0.3, 3)):
        explorer.locator(f"[data-cost={name}] [type=range]").fill(str(value))
        assert explorer.locator(f"[name={name}]").input_value() == str(value)
        stated[name] = value
        check()
    explorer.locator("[name=draft_ms]").fill("0.037")
    stated["draft_ms"] = 0.037
    check()
    for size in (4, 16):
        explorer.get_by_label("Batch size").select_option(label=str(size))
        stated["batch_size"] = size
        check()
    explorer.get_by_label("Prompts").select_option(index=2)
    stated["group"] = NASTY
    check()
    explorer.get_by_label("Hardware profile").select_option(label=A6000)
    stated = {"hardware": A6000, "group": NASTY, "batch_size": 16}
    check()
    assert (
        "(estimated)" in explorer.locator(".finding").inner_text()
        and "not timed a batch of 16" in explorer.inner_text()
    )
    explorer.get_by_label("Batch size").select_option("1")
    explorer.get_by_label("Hardware profile").select_option(label="m4-mlx-qwen2.5-7b (bundled)")
    stated = {"hardware": "m4-mlx-qwen2.5-7b", "group": NASTY}
    check()
    assert "predict neither pair" in explorer.inner_text() and explorer.locator("path.of-present").get_attribute("d")
    assert len(set(seen)) == len(seen)
    explorer.get_by_role("button", name="Back to the present hardware").click()
    assert explorer.locator("path.of-static").get_attribute("d") == seen[0]


@pytest.mark.parametrize("case", ["case-1", "case-2"])
def test_the_ranges_are_a_sweeps_and_at_other_costs_hold_a_sweeps(report, visit, run, case):
    explorer = visit(report, case).locator(f"#{case} .explorer")

    def ranges():
        rows = run.json(*shlex.split(command_of(explorer))[1:])["rows"]
        texts = explorer.locator(".lengths td:nth-child(3)").all_text_contents()
        for line in explorer.locator(".finding .line").all_inner_texts():
            assert re.search(r"\d to \d|if these times hold|pay at these costs", line)
        assert explorer.locator(".curve .range").count() == len(texts)
        for row, text in zip((row for row in rows if row["role"] == "static"), texts, strict=True):
            ends = [float(end) for end in re.findall(r"[\d.]+", text)] or [row["speedup"]] * 2
            yield *ends, row["speedup_low"], row["speedup_high"]

    own = np.array(list(ranges()))
    assert own[:, :2] == pytest.approx(own[:, 2:], rel=6e-3) and (own[:, 0] < own[:, 1]).any()
    for name, value in zip(COSTS, ("4.5", "31", "0.5", "6")):
        explorer.locator(f"[name={name}]").fill(value)
        low, high, true_low, true_high = np.array(list(ranges())).T
        assert (low <= true_low * 1.02).all() and (high >= true_high / 1.02).all(), name


def test_a_cost_that_cannot_be_is_not_priced(report, visit):
    explorer = visit(report).locator("#case-1 .explorer")
    before, box = shown(explorer), explorer.locator("[name=target_ms]")
    for text in ("0", "-3", "", "1e9"):
        box.fill(text)
        assert shown(explorer) == before
    box.press("Tab")
    assert box.input_value() == "10"


def test_a_shell_reads_the_command_as_it_is_meant(report, visit, tmp_path):
    explorer = visit(report).locator("#case-1 .explorer")
    explorer.get_by_label("Prompts").select_option(index=2)
    script = f"simlab() {{ printf '%s\\0' \"$@\"; }}; {command_of(explorer)}"
    words = subprocess.check_output([program("bash"), "-c", script], cwd=tmp_path, text=True).split("\0")
    assert words[1] == str(report.with_name("manifest.json")) and NASTY in words and not any(tmp_path.iterdir())


def test_what_cannot_be_priced_again_is_left_out_and_named(report, visit):
    page = visit(report)
    words = page.locator("#case-1 .explorer").inner_text()
    assert "not held out" in words and "change with the costs: the oracle, cost-aware." in words
    page.locator("#case-1 [name=draft_ms]").fill("2")
    assert {spec.partition(":")[0] for spec in shown(page.locator("#case-1 .explorer"))} == {
        "static", "confidence", "heuristic", "Mine",
    }  # fmt: skip
    page.locator("nav a[href='#case-3']").click()
    page.locator("#case-3").wait_for()
    assert "two devices" in page.locator("#case-3").inner_text() and not page.locator("#case-3 .explorer").count()


def a_log():
    rounds = np.random.default_rng(0).binomial(3, 0.6, (3, 30)).tolist()
    requests = [{"id": str(n), "rounds": [{"drafted": 3, "accepted": a} for a in own]} for n, own in enumerate(rounds)]
    return simlab.Trace.from_requests({"kind": "rounds"}, requests)


@pytest.mark.parametrize(
    ("trace", "settings"),
    [
        (EAGLE, {"policies": "tree:topk=4,steps=5,nodes=4/12", "with_prefill": True}),
        (EAGLE, {"drafter": "ngram-simple:n=2,m=8+recorded", "batch_size": 2, "verification": "ragged"}),
        (EAGLE, {"drafter": "ngram-mod:match=2,min=1,max=8", "shuffle": True, "seed": 3}),
        ("gpt2-roberta", {"cache_reuse": False}),
        (a_log, {}),
    ],
    ids=["head and tree", "stack", "no model", "block", "log"],
)
def test_every_kind_of_drafter_is_priced_as_a_sweep_prices_it(trace, settings, visit, run, tmp_path, monkeypatch):
    few_figures(monkeypatch, 0)
    monkeypatch.setattr("simlab.reporting.explorer.bundled_profiles", list)
    given = trace() if callable(trace) else simlab.load_trace(trace)
    times = {"draft_ms": 1.0, "target_ms": 9.0, "backlog_ms": 0.1, "prefill_token_ms": 0.2, "verify_ms": {8: 13.0}}
    given = given.take(range(0, len(given), -(-len(given) // 6)))
    page = simlab.report(
        given, tmp_path / "r", hardware=simlab.Profile(**times), **{"policies": "heuristic:start=2"} | settings
    )
    explorer = visit(page).locator(".explorer")
    assert_repeats(explorer, run)
    assert explorer.locator("[name=draft_ms]").is_disabled() == ("shuffle" in settings)
    assert explorer.locator(".best-tree").count() == ("with_prefill" in settings)
    assert ("(estimated)" in explorer.locator(".finding").inner_text()) == (trace is a_log or "batch_size" in settings)
    for name, value in zip(COSTS, ("0.4", "31", "1.7", "2")):
        if explorer.locator(f"[name={name}]").is_enabled():
            explorer.locator(f"[name={name}]").fill(value)
    assert_repeats(explorer, run)
    explorer.get_by_label("Batch size").select_option("8")
    explorer.get_by_label("Prompts").select_option(index=explorer.locator("[name=group] option").count() - 1)
    assert_repeats(explorer, run)


def test_one_prompt_and_a_policy_with_no_file(live, visit, run, tmp_path, monkeypatch):
    class Local(simlab.Policy):
        def limit(self, draft):
            return 1 + draft.start % 2

    few_figures(monkeypatch, 0)
    with pytest.warns(simlab.SimlabWarning, match="has no file"):
        path = simlab.report(live.take([0]), tmp_path / "r", policies=Local, drafter="lookup", target_ms=10)
    page = visit(path)
    assert "One prompt cannot show" in page.locator(".answer").inner_text()
    assert "nan" not in page.locator("header").inner_text() and "in a range of" in page.locator("header").inner_text()
    assert "It leaves out Local" in page.locator(".explorer").inner_text()
    rows, figures = run.json(*shlex.split(command_of(page))[1:])["rows"], shown(page.locator(".explorer"))
    assert figures.pop("Local") and figures == pytest.approx({row["policy"]: row["speedup"] for row in rows}, rel=1e-5)


def test_each_case_has_its_answer(report, visit):
    page, folder = visit(report), report.parents[1]
    comparison = simlab.compare(
        folder / "t.parquet", [*GRIDS, f"{folder / 'my.py'}:Mine:length=1/3"], folder / "p.toml"
    )
    best, answers = (
        comparison.methods.set_index("family").loc[comparison.best],
        page.locator(".answer").all_text_contents(),
    )
    assert page.title() == NASTY and len(answers) == 3 and NASTY in answers[0]
    assert all(words in answers[0] for words in (comparison.best, f"{best['speedup']:.2f} times", *comparison.ties))
    assert "predict neither pair" in answers[1] and "predict neither pair" not in answers[0]
    for link, view in zip(page.locator("nav a").all(), ("case-1", "case-2", "case-3", "overall"), strict=True):
        link.click()
        page.locator(f"#{view}").wait_for()
        assert page.locator(".view:visible").count() == 1 and link.get_attribute("aria-current")


SCREENS = pytest.mark.parametrize("screen", [(375, 667), (1024, 600), (1440, 900)], ids=["phone", "laptop", "desktop"])
GGUF, NATIVE, M4 = "smollm2-1.7b-135m-gguf", "cpu-llamacpp-native-smollm2-1.7b", "m4-mlx-qwen2.5-7b"


def in_first_screen(locator, screen):
    box = locator.bounding_box()
    return box["y"] >= 0 and box["y"] + box["height"] <= screen[1]


@pytest.fixture(scope="module")
def rivals(tmp_path_factory):
    """Two drafters for one target, on two machines. The second machine's times are another model's."""
    traces = [
        {"path": GGUF, "policies": "cost-aware:max=3/4"},
        {"path": GGUF, "drafter": "lookup", "policies": "static"},
    ]
    experiment = simlab.Experiment(traces=traces, hardware=[NATIVE, M4])
    with pytest.MonkeyPatch.context() as patch:
        few_figures(patch, 1)
        return simlab.report(experiment, tmp_path_factory.mktemp("rivals") / "out")


@SCREENS
def test_several_cases_open_on_one_small_table(rivals, visit, screen):
    page = visit(rivals, None, *screen)
    table, data = page.locator(".overview"), pd.read_csv(rivals.parent / "tables" / "main.csv").query("role != 'bound'")
    assert table.locator("th").all_text_contents() == ["Machine", "Target", "Drafter", "Setting", "Speedup", "Range"]
    best = data.loc[data.groupby(["hardware", "drafter"])["speedup"].idxmax()]
    expected = [
        [row.hardware, "SmolLM2-1.7B-Instruct-Q8_0.gguf", row.drafter, row.policy]
        + [
            f"{row.speedup:.2f}\N{MULTIPLICATION SIGN}" + "\xa0!" * (row.hardware == M4),
            f"{row.speedup_low:.2f} to {row.speedup_high:.2f}",
        ]
        for row in best.sort_values(["hardware", "speedup"], ascending=[True, False]).itertuples()
    ]
    assert [row.locator("td").all_text_contents() for row in table.locator("tbody tr").all()] == expected
    assert table.locator(".fastest td:nth-child(4)").all_text_contents() == data["policy"][data["is_best"]].tolist()
    assert in_first_screen(table, screen) and page.locator("header").inner_text().split().index("Each") < 60
    sizes = (
        table.locator("tbody tr")
        .first.locator("a, td")
        .evaluate_all("all => all.map(one => getComputedStyle(one).fontSize)")
    )
    assert len(set(sizes)) == 1


def test_two_devices_are_a_machine_of_their_own(live, visit, tmp_path, monkeypatch):
    few_figures(monkeypatch, 0)
    traces = [{"path": live}, {"path": live, "schedule": "async"}]
    page = visit(simlab.report(simlab.Experiment(traces=traces, policies="static", **FLAT), tmp_path / "r"), "case-2")
    assert page.locator(".overview a").all_inner_texts() == ["custom", "custom, two devices"]
    assert not page.locator(".overview .fastest").count()
    left, right = page.locator("#case-2 .texts pre").all()
    assert left.inner_html() != right.inner_html()


def test_a_warning_stands_once_and_glossaries_are_closed(rivals, visit):
    for place in ("case-2", "case-4"):
        page = visit(rivals, place)
        assert page.locator("body").inner_text().count("predict neither pair") == 1
        assert not page.locator("dl:visible").count()
    page = visit(rivals, "overall")
    assert "n/a" not in page.locator("#overall table").inner_text() and not page.locator("dl:visible").count()


@SCREENS
def test_the_demo_opens_on_its_answer_which_leads_its_table(visit, screen, demo_page):
    page = visit(demo_page, None, *screen)
    assert in_first_screen(page.locator(".answer"), screen) and "max=3, min=0, p_min=0.35" in page.inner_text(
        ".verdict"
    )
    names = page.locator(".check td.text").all_inner_texts()
    assert names[0].endswith("n-max 3, p-min 0.35") and len(names) == 3 and "the first row" in page.inner_text("header")


@pytest.fixture(scope="module")
def demo_page(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        few_figures(patch, 0)
        simlab.demo(folder := tmp_path_factory.mktemp("demo"))
    return folder / "index.html"


def test_the_explorer_opens_on_the_answers_setting(rivals, report, visit):
    winners = set()
    for path, count in ((rivals, 4), (report, 2)):
        for place in (f"case-{number + 1}" for number in range(count)):
            page = visit(path, place)
            winners.add(answer := page.locator(f".overview tr:has([href='#{place}']) code").text_content())
            assert page.locator(f"#{place} .finding [data-policy]").first.get_attribute("data-policy") == answer
    assert any(spec.startswith("cost-aware") for spec in winners)  # The explorer cannot price this one itself.


def test_a_choice_in_the_explorer_never_changes_another(report, visit):
    explorer = visit(report).locator("#case-1 .explorer")
    profile, group, size = (explorer.locator(f"[name={name}]") for name in ("profile", "group", "batch_size"))
    offered = []
    for choices in (("2", "1"), ("2", "16"), ("0", "4")):
        profile.select_option("0")
        group.select_option(choices[0])
        size.select_option(choices[1])
        offered.append(profile.locator("option:enabled").evaluate_all("all => all.map(one => one.value)"))
        assert all("no figures" in text for text in profile.locator("option:disabled").all_text_contents())
        for value in offered[-1]:
            profile.select_option(value)
            assert (group.input_value(), size.input_value()) == choices
    assert len(offered[0]) > len(offered[1]) > 1


def test_nothing_covers_the_focused_control_on_a_phone(rivals, visit):
    page = visit(rivals, "case-1-what-if", 375, 667)
    uncovered = """() => {
      const one = document.activeElement, box = one.getBoundingClientRect();
      return one.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
    }"""
    page.locator("#case-1 .copy").focus()
    for _ in range(14):
        page.keyboard.press("Shift+Tab")
        assert page.evaluate(uncovered)
    top, finding = (page.locator(f"#case-1 {name}").first.bounding_box() for name in (".slider", ".finding"))
    assert finding["y"] + finding["height"] - top["y"] < 560  # Every slider fits a screen together with the finding.


def test_the_viewer_opens_on_panes_that_differ(visit, tmp_path, monkeypatch):
    few_figures(monkeypatch, 0)
    accepted = [[0], *([[5, 4, 3, 2, 1, 0, 0, 1, 0] * 4] * 3)]  # No policy can differ on the first request.
    trace = simlab.Trace.from_requests(
        {"kind": "lengths", "max_new_tokens": 36}, [{"id": str(n), "accepted": own} for n, own in enumerate(accepted)]
    )
    page = visit(simlab.report(trace, tmp_path / "r", policies="heuristic:start=1", **FLAT))
    left, right = page.locator(".texts pre").all()
    assert left.inner_html() != right.inner_html()


def test_code_in_a_caveat_is_set_as_code(visit, live, tmp_path, monkeypatch):
    few_figures(monkeypatch, 0)
    profiles = [simlab.Profile(**FLAT), simlab.Profile(name="guess", basis="estimated", **FLAT)]
    page = visit(simlab.report(live, tmp_path / "r", hardware=profiles, policies="heuristic:start=1"))
    page.locator("#case-1 [name=profile]").select_option("1")
    for place in ("#case-1 .caveats", "#case-2 .voiding", "#overall li"):
        assert "simlab profile" in page.locator(f"{place} code").all_text_contents()
    assert "`" not in "".join(page.locator("li, .note").all_text_contents())


def test_tables_sort_and_explain_their_columns_and_methods(report, visit):
    case = visit(report).locator("#case-1")
    table = case.locator("table.sortable").first
    for descending in (False, True):
        table.get_by_role("button", name="Speedup").click()
        values = [float(re.match(r"[\d.]+", text)[0]) for text in table.locator("td:nth-child(3)").all_inner_texts()]
        assert values == sorted(values, reverse=descending) and len(set(values)) > 2
    for name in ("What the columns mean", "What each policy does"):
        case.get_by_text(name).first.click()
    terms = dict(zip(case.locator("dt:visible").all_inner_texts(), case.locator("dd:visible").all_inner_texts()))
    names = [text.split()[0] for text in table.locator("td:first-child").all_inner_texts()]
    assert all(terms[word] for word in [*table.locator("th").all_inner_texts(), *names]) and NASTY in terms["Mine"]


def test_the_viewer_shows_each_method_with_the_prompt_and_its_counts(report, visit):
    viewer, folder = visit(report).locator("#case-1 .viewer"), report.parents[1]
    viewer.locator(".request").select_option(index=3)
    request, menu = simlab.load_trace(folder / "t.parquet").request(f"{NASTY}3"), viewer.locator(".policy").last
    specs = menu.locator("option").all_inner_texts()
    assert viewer.locator(".prompt").text_content() == "<b>" * len(request["prompt"]) and len(specs) == 6
    left, right = viewer.locator("pre").all()
    for spec in specs:
        menu.select_option(label=spec)
        policy = f"{folder / 'my.py'}:{spec}" if spec.startswith("Mine") else spec
        own = simlab.replay(folder / "t.parquet", policy, folder / "p.toml").requests.iloc[3]
        counts = f"{own.tokens} tokens in {own.rounds} rounds, at {own.speedup:#.3g}"
        assert viewer.locator(".counts").last.inner_text().startswith(counts)
        text = "".join(right.locator(".line > :not(.rejected)").all_text_contents())
        assert text == "".join(request["text"]).replace("\n", "\u21b5")
        tops = [pane.locator(".line").evaluate_all("rows => rows.map(row => row.offsetTop)") for pane in (left, right)]
        assert tops[0] == tops[1] and len(set(tops[0])) > 3
    assert "<b>" in left.locator(".rejected").first.text_content()
    assert "\u21b5" in "".join(left.locator(".corrected").all_text_contents())


def test_back_from_a_figure_finds_all_as_it_was_left(report, visit):
    page = visit(report, "case-2")
    case = page.locator("#case-2")
    case.locator("[name=draft_ms]").fill("2.5")
    case.locator("[name=group]").select_option(index=1)
    case.locator(".request").select_option(index=5)
    case.locator(".policy").first.select_option(index=2)

    def state():
        values = case.locator("select, input").evaluate_all("all => all.map(one => one.value)")
        return values, case.locator(".texts").inner_html(), command_of(case), shown(case), case.is_visible()

    before, figure = state(), case.locator("a.enlarge").first
    figure.click()
    page.locator("dialog").wait_for()
    assert page.locator("dialog img").bounding_box()["width"] > 1.5 * figure.bounding_box()["width"]
    page.go_back()
    page.locator("dialog").wait_for(state="hidden")
    assert state() == before
    page.goto(next(report.parent.glob("2-*/figures/*.png")).as_uri())
    page.go_back()
    assert state() == before


@pytest.mark.parametrize("place", [None, "case-1", "case-1-what-if"])
def test_back_keeps_the_place_the_folds_and_the_sort(report, visit, place):
    page = visit(report, place)
    case = page.locator("#case-1")
    case.get_by_text("The fastest against each other policy").click()
    for name in ("Speedup", "Speedup", "Settings"):
        case.locator("table.sortable").first.get_by_role("button", name=re.compile(f"^{name}")).click()
    figure = case.locator("figure").last
    figure.scroll_into_view_if_needed()

    def state():
        page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
        folds = case.locator("details").evaluate_all("all => all.map(one => one.open)")
        return round(figure.bounding_box()["y"]), folds, case.locator("table.sortable").first.inner_html()

    before = state()
    assert page.evaluate("scrollY") > 1000 and any(before[1])
    figure.locator("a.enlarge").click()
    page.locator("dialog").wait_for()
    page.go_back()
    page.locator("dialog").wait_for(state="hidden")
    assert state() == before
    link = figure.get_by_role("link", name="PDF", exact=True)
    link.evaluate("link => link.href = link.href.replace('-1col.pdf', '.png')")  # A headless browser shows no PDF.
    link.click()
    page.wait_for_url("**/*.png")
    page.go_back()
    assert state() == before


def test_the_keyboard_alone_is_enough(report, visit, run):
    page = visit(report, "overall")

    def reach(selector, key="Tab"):
        for _ in range(120):
            page.keyboard.press(key)
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"{key} never reaches {selector}")

    def changes(selector, key, watched):
        reach(selector)
        before = page.locator(f"#case-1 {watched}").first.inner_html()
        page.keyboard.press(key)
        return page.locator(f"#case-1 {watched}").first.inner_html() != before

    reach("nav a[href='#case-1']", "Shift+Tab")
    page.keyboard.press("Enter")
    page.locator("#case-1").wait_for()
    for name in ("profile", "group", "batch_size"):
        assert changes(f"[name={name}]", "ArrowDown", ".command")
    for name in COSTS:
        assert changes(f"[data-cost={name}] [type=range]", "ArrowRight", ".command")
    assert_repeats(page.locator("#case-1 .explorer"), run)
    assert changes("th.number button", "Enter", ".sortable tbody")
    reach("a.enlarge")
    page.keyboard.press("Enter")
    page.locator("dialog").wait_for()
    page.keyboard.press("Escape")
    page.wait_for_function("!document.querySelector('dialog').open && document.activeElement.matches('a.enlarge')")
    assert changes(".request", "ArrowDown", ".texts") and changes(".policy", "ArrowDown", ".texts")


CUT_OFF = """() => {
  for (const list of document.querySelectorAll("details")) list.open = true;
  const width = document.documentElement.clientWidth;
  const cut = Array.from(document.querySelectorAll("body *")).filter((one) => {
    const box = one.getBoundingClientRect(), clips = getComputedStyle(one).overflowX !== "visible";
    const hides = clips && !one.matches("select") && one.scrollWidth > one.clientWidth + 1;
    return box.width && (box.left < 0 || box.right > width + 0.5 || hides);
  });
  return [document.documentElement.scrollWidth - width, ...cut.map((one) => one.outerHTML.slice(0, 80))];
}"""


@pytest.mark.parametrize("view", ["case-1", "case-3", "overall"])
def test_nothing_is_cut_off_on_a_phone(report, visit, view):
    assert visit(report, view, width=390).evaluate(CUT_OFF) == [0]


def test_the_command_follows_a_project_that_has_moved(report, visit, run, tmp_path):
    moved = shutil.copytree(report.parents[1], tmp_path.with_name("moved")) / "out" / "index.html"
    assert str(report.parents[1]) not in moved.read_text()
    explorer = visit(moved, "case-2").locator("#case-2 .explorer")
    assert str(moved.parent) in command_of(explorer)
    assert_repeats(explorer, run)


def test_a_case_is_swept_under_the_reports_own_settings(report, run):
    manifest = report.with_name("manifest.json")
    stored = next(report.parent.glob("2-*/sweep.csv")).read_text()
    rows = run.json("sweep", manifest, "--case", 2, "--run-code")["rows"]
    assert len(rows) == stored.count("\n") - 2 and all(row["policy"] in stored for row in rows)  # all but the oracle
    assert "from 1 to 3" in run.error("sweep", manifest, "--case", 4)
    assert "manifest.json" in run.error("sweep", LIVE, "--case", 1)
