"""The cache, resumption and failure isolation of a graph, with steps that only handle text."""

import os
import shutil
from pathlib import Path

import pytest

from bayesimg.errors import InputError
from bayesimg.parallel.processes import map_in_processes
from bayesimg.pipelines.graph import Graph, GraphRunner, SourceFile
from bayesimg.pipelines.pages import build_quality_tables


def convert_to_upper(context, source):
    if (text := source.read_text()) == "invalid":
        raise InputError("expected valid text")
    if text == "doubtful":
        context.add_warning("the text is doubtful")
    context.save_text("out.txt", text.upper())


def repeat_text(context, source, count):
    context.save_text("out.txt", source.read_text() * count)
    if os.environ.get("INTERRUPT_STEP"):
        raise KeyboardInterrupt


def write_constant(context):
    context.save_text("out.txt", "constant")


@pytest.fixture
def build_graph(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("raw.txt").write_text("abc")
    Path("raw.json").write_text("{}")

    def build(count=2, export="sub-01/repeated.txt", directory="out"):
        graph = Graph(tmp_path / directory, "sub-01")
        source = SourceFile(tmp_path / "raw.txt", (tmp_path / "raw.json",))
        upper = graph.add_step("upper", convert_to_upper, source=source)
        graph.add_step(
            "repeat", repeat_text, {"out.txt": export}, source=upper / "out.txt", count=count
        )
        graph.add_step("constant", write_constant, {"out.txt": "constant.txt"})
        return graph

    return build


def run_graph(graph, **options):
    return GraphRunner(graph).run(**options)


def list_modification_times():
    return {path: path.stat().st_mtime_ns for path in Path("out").rglob("*") if path.is_file()}


def test_rerun_changes_no_file(build_graph):
    assert run_graph(build_graph()).computed == ["upper", "repeat", "constant"]
    assert Path("out/sub-01/repeated.txt").read_text() == "ABCABC"
    before = list_modification_times()
    assert run_graph(build_graph()).computed == []
    assert list_modification_times() == before


def test_changed_option_reruns_only_its_step(build_graph):
    run_graph(build_graph())
    assert run_graph(build_graph(count=3)).computed == ["repeat"]
    assert Path("out/sub-01/repeated.txt").read_text() == "ABC" * 3


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("raw.txt", "abc", []),
        ("raw.txt", "xyz", ["upper", "repeat"]),
        ("raw.txt", "aBc", ["upper"]),
        ("raw.json", "[]", ["upper"]),
        ("out/sub-01/repeated.txt", "edited", ["repeat"]),
    ],
)
def test_steps_depend_on_content(build_graph, name, text, expected):
    run_graph(build_graph())
    Path(name).write_text(text)
    assert run_graph(build_graph()).computed == expected
    assert Path("out/sub-01/repeated.txt").read_text() == Path("raw.txt").read_text().upper() * 2


def test_derivatives_are_restored_or_renamed_without_work(build_graph):
    run_graph(build_graph())
    Path("out/constant.txt").unlink()
    assert run_graph(build_graph(export="renamed.txt")).computed == []
    assert sorted(path.name for path in Path("out").rglob("*.txt") if "work" not in path.parts) == [
        "constant.txt",
        "renamed.txt",
    ]
    shutil.copytree("out", "copy", copy_function=shutil.copyfile)
    assert run_graph(build_graph(directory="copy")).computed == []


def test_interrupted_run_resumes_at_the_unfinished_step(build_graph, monkeypatch):
    monkeypatch.setenv("INTERRUPT_STEP", "1")
    with pytest.raises(KeyboardInterrupt):
        run_graph(build_graph())
    assert not Path("out/sub-01/repeated.txt").exists()
    monkeypatch.delenv("INTERRUPT_STEP")
    assert run_graph(build_graph()).computed == ["repeat", "constant"]


def test_failure_removes_dependent_results_and_spares_others(build_graph):
    run_graph(build_graph())
    Path("raw.txt").write_text("invalid")
    result = run_graph(build_graph())
    assert (result.errors, result.cached) == (["upper: expected valid text"], ["constant"])
    assert not Path("out/sub-01/repeated.txt").exists()


def test_strict_run_fails_on_a_cached_warning(build_graph):
    Path("raw.txt").write_text("doubtful")
    assert run_graph(build_graph()).warnings == ["upper: the text is doubtful"]
    assert "doubtful" in run_graph(build_graph(), strict=True).errors[0]
    assert run_graph(build_graph()).computed == []


def test_states_predict_the_run_and_write_nothing(build_graph):
    assert not any(is_cached for _, is_cached in GraphRunner(build_graph()).iterate_states())
    assert not Path("out").exists()
    run_graph(build_graph())
    Path("raw.txt").write_text("xyz")
    states = {
        step.name: is_cached for step, is_cached in GraphRunner(build_graph()).iterate_states()
    }
    assert states == {"upper": False, "repeat": False, "constant": True}


def test_worker_that_dies_loses_only_its_task():
    results = dict(map_in_processes(lambda number: number * 2 or os._exit(1), [0, 1, 2, 3], 2))
    assert isinstance(results.pop(0), BaseException)
    assert results == {1: 2, 2: 4, 3: 6}


def test_quality_table_marks_the_outlier():
    values = [0.10, 0.12, 0.09, 0.11, 0.9, 0.13]
    statuses = {
        f"sub-{k}": {"measures": {"task-a_bold-realign": {"FD": value}}}
        for k, value in enumerate(values)
    }
    [table] = build_quality_tables(statuses)
    assert [key for key, [(_, is_outlier)] in table["rows"] if is_outlier] == [("sub-4", "task-a")]


@pytest.mark.parametrize("change", ["none", "removed", "edited", "dropped"])
def test_unplanned_steps_are_published_only_while_their_inputs_are_unchanged(build_graph, change):
    run_graph(graph := build_graph())
    if change != "none":
        Path("raw.txt").unlink()
    if change == "edited":
        Path("raw.txt").write_text("xyz")
    if change == "dropped":
        Path("raw.txt").symlink_to("annex/missing")
    del graph.steps["upper"], graph.steps["repeat"]
    (runner := GraphRunner(graph)).run()
    is_outdated = change in ("removed", "edited")
    assert bool(runner.unpublish_outdated_steps()) == is_outdated
    assert Path("out/sub-01/repeated.txt").exists() != is_outdated
    assert ("repeat" in graph.read_records()) != is_outdated
    assert Path("out/constant.txt").exists()

    Path("raw.txt").unlink(missing_ok=True)
    Path("raw.txt").write_text("abc")
    assert run_graph(build_graph()).computed == []
    assert Path("out/sub-01/repeated.txt").exists() and "repeat" in graph.read_records()
