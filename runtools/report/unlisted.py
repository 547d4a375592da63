"""Telling the files of a report that has no list of them, as those of the first releases."""

from pathlib import Path

BEGINNINGS = {
    "curves.csv": ("Task,Method,Seeds,",),
    "returns.csv": ("Task,Method,Seeds,Steps,",),
    "returns.md": ("| Task | Method | Seeds | Steps |",),
    "returns.tex": ("\\begin{tabular}{llrr",),
    "comparison.csv": ("Measure,Method,Estimate,",),
    "comparison.md": ("| Measure | Method | Estimate |",),
    "comparison.tex": ("\\begin{tabular}{llr}\n\\toprule\nMeasure & Method & Estimate",),
    "report.md": ("| Task | Method | Seeds | Steps |", "- "),
}


def find_unlisted_report(folder: Path) -> list[str]:
    """Tables are known by their headers, and figures by the tables that were written with them."""
    if (folder / ".rl-report.json").exists():
        return []
    found = []
    for name, beginnings in BEGINNINGS.items():
        if (folder / name).is_file():
            if (folder / name).read_text("utf-8-sig", errors="replace").startswith(beginnings):
                found.append(name)
    if "report.md" not in found:  # which every report has, and which was written last
        return []
    is_only_notes = (folder / "report.md").read_bytes().startswith(b"- ")
    if is_only_notes and b" is unfinished, at step " not in (folder / "report.md").read_bytes():
        return []
    written = (folder / "report.md").stat().st_mtime
    for stem in ["curves", "comparison"] if "comparison.csv" in found else ["curves"]:
        for file in folder / f"{stem}.png", folder / f"{stem}.pdf":
            is_in_time = file.is_file() and file.stat().st_mtime < written + 60
            if is_in_time and b"Matplotlib" in file.read_bytes():
                found.append(file.name)
    return found
