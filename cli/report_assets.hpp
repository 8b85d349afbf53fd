// The report's style sheet and script.
#pragma once

#include <string_view>

namespace tilehound::cli {

constexpr std::string_view kPageStyle = R"css(
:root { color-scheme: light dark; --ink: #1c2330; --soft: #5a6475; --paper: #fff; --panel: #f3f5f8;
  --rule: #d9dee6; --won: #1566c0; --tied: #6f7887; --lost: #c2500a; }
@media (prefers-color-scheme: dark) { :root { --ink: #e6e9ef; --soft: #a0a9b8; --paper: #14171d;
  --panel: #1e232c; --rule: #333a47; --won: #64a9f5; --tied: #98a1b0; --lost: #f5985a; } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 1100px;
  margin: 0 auto; padding: 24px 16px 48px; }
h1 { font-size: 26px; margin: 0; } h2 { font-size: 19px; margin: 36px 0 10px; }
code { font-size: 13px; overflow-wrap: anywhere; }
header p, figcaption, .card, .aside { color: var(--soft); } header p { margin: 4px 0; }
.notice { border-left: 4px solid var(--lost); background: var(--panel); padding: 10px 14px; margin: 16px 0;
  overflow-wrap: anywhere; }
.notice ul { margin: 6px 0 0; padding-left: 20px; } .layers { color: var(--soft); font-size: 12px; }
.cards { display: flex; flex-wrap: wrap; gap: 12px; margin-top: 20px; } .cards:empty { display: none; }
.card { flex: 1 1 170px; background: var(--panel); border-radius: 8px; padding: 14px 16px; font-size: 14px; }
.card b { display: block; font-size: 22px; color: var(--ink); }
figure { margin: 0; } .scroll { overflow-x: auto; } svg { display: block; width: 100%; min-width: 760px; }
svg text { font-size: 12px; fill: var(--ink); } circle { fill-opacity: .75; }
.grid { stroke: var(--rule); } .roof { stroke: var(--ink); stroke-width: 1.5; }
.won, .alone { color: var(--won); fill: var(--won); } .tied { color: var(--tied); fill: var(--tied); }
.lost { color: var(--lost); fill: var(--lost); } .guess { fill: var(--paper); stroke: var(--won); stroke-width: 1.5; }
table { border-collapse: collapse; width: 100%; font-size: 13px; font-variant-numeric: tabular-nums; }
th, td { padding: 5px 8px; border-bottom: 1px solid var(--rule); text-align: left; vertical-align: top;
  white-space: nowrap; }
td:is(:first-child, :last-child):not(.number) { white-space: normal; overflow-wrap: anywhere; min-width: 190px; }
.number { text-align: right; } td details { white-space: normal; min-width: 120px; } summary { cursor: pointer; }
th button { font: inherit; color: inherit; background: none; border: 0; padding: 0; cursor: pointer; }
th[aria-sort=ascending] button::after { content: " ▲"; } th[aria-sort=descending] button::after { content: " ▼"; }
)css";

// A cell with a figure has it in data-value. Cells without one go last, whichever the direction.
constexpr std::string_view kPageScript = R"js(
for (const head of document.querySelectorAll("th")) head.addEventListener("click", () => {
  const sign = head.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of head.parentNode.cells) other.removeAttribute("aria-sort");
  head.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const words = new Intl.Collator("en", {numeric: true});
  const compare = (a, b) => {
    if (!head.classList.contains("number")) return sign * words.compare(a.textContent, b.textContent);
    const [x, y] = [a.dataset.value, b.dataset.value];
    return x && y ? sign * (x - y) : !x - !y;
  };
  const body = head.closest("table").tBodies[0];
  const rows = [...body.rows].sort((a, b) => compare(a.cells[head.cellIndex], b.cells[head.cellIndex]));
  for (const row of rows) body.append(row);
});
)js";

}  // namespace tilehound::cli
