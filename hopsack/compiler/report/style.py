"""The report's style sheet. A colour's class sets `--c`, which shapes then fill or stroke with."""

STYLE = """
:root {
  color-scheme: light dark;
  --page: #f4f5f7; --card: #fff; --ink: #1c2128; --faint: #59636e; --rule: #dde1e6; --track: #f0f2f5;
  --on: #fff; --mark: #dcf5e3;
  --h0: #2f6fd0; --h1: #c4600c; --h2: #1a8560; --h3: #8a52c9; --h4: #c93c66; --h5: #0f8399; --h6: #94780a;
  --h7: #66738a; --plain: #8b95a1; --bad: #cf3434;
  --mono: ui-monospace, SFMono-Regular, Menlo, Consolas, "Liberation Mono", monospace;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #0e1116; --card: #171b22; --ink: #e3e8ee; --faint: #9aa5b1; --rule: #2c333d; --track: #212730;
    --on: #0e1116; --mark: #173a29;
    --h0: #6aa5f8; --h1: #f0a050; --h2: #4cc79a; --h3: #b992f0; --h4: #f283a5; --h5: #4fc3d9; --h6: #d9c04f;
    --h7: #9aa8c0; --plain: #727d8a; --bad: #f57373;
  }
}
.hue0 { --c: var(--h0) } .hue1 { --c: var(--h1) } .hue2, .good { --c: var(--h2) } .hue3 { --c: var(--h3) }
.hue4 { --c: var(--h4) } .hue5 { --c: var(--h5) } .hue6 { --c: var(--h6) } .hue7 { --c: var(--h7) }
.second { --c: color-mix(in srgb, var(--h2) 45%, var(--ink)) }
.third { --c: color-mix(in srgb, var(--h2) 45%, var(--h6)) }
.fourth { --c: color-mix(in srgb, var(--h6) 45%, var(--ink)) }
.plain { --c: var(--plain) } .bad { --c: var(--bad) }

* { box-sizing: border-box }
body {
  max-width: 1200px; margin: 0 auto; padding: 24px 20px 40px; background: var(--page); color: var(--ink);
  font: 14px/1.5 system-ui, -apple-system, "Segoe UI", "Liberation Sans", sans-serif; overflow-wrap: anywhere;
}
h1 { margin: 0 0 4px; font-size: 26px }
h2 { margin: 0 0 12px; font-size: 18px }
h3 { margin: 22px 0 8px; font-size: 14px }
h2 + h3, .beside h3 { margin-top: 0 }
small { margin-left: 10px; color: var(--faint); font-size: 12.5px; font-weight: 400 }
h1 small, h2 small { font-size: 14px }
p, ul { margin: 6px 0 }
ul { padding-left: 20px }
a { color: var(--h0); text-decoration: none }
a:hover { text-decoration: underline }
b.good, b.bad { color: var(--c) }
code { font: 12px/1.5 var(--mono) }
header code { color: var(--faint) }
nav { display: flex; flex-wrap: wrap; gap: 4px 20px; margin: 14px 0 }
section {
  margin: 14px 0; padding: 18px 22px; border: 1px solid var(--rule); border-radius: 8px;
  background: var(--card);
}
.note { color: var(--faint); font-size: 12.5px }
.scroll { overflow-x: auto }
.scroll > svg { display: block; width: 100% }
#graph .scroll { max-height: 820px; overflow-y: auto }
#graph .scroll > svg { margin: 0 auto 10px }

table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums }
th { color: var(--faint); font-size: 12.5px; font-weight: 400; text-align: left }
th, td { padding: 4px 14px 4px 0; border-bottom: 1px solid var(--rule) }
tr:last-child td { border-bottom: 0 }
.number { padding: 4px 0 4px 14px; text-align: right; white-space: nowrap }
.map table { min-width: 640px }
.map td { line-height: 1.3 }
.map td:first-child { width: 34% }
.map td:nth-child(2) { width: 54% }
.map small { display: block; margin: 0 }
.bar { display: block; width: 100%; height: 22px }

.legend { display: flex; flex-wrap: wrap; gap: 2px 16px; font-size: 12.5px }
.swatch {
  display: inline-block; width: 11px; height: 11px; margin-right: 6px; border-radius: 2px;
  background: var(--c);
}
.swatch.tick { width: 2px; background: var(--ink) }
.swatch.turn { width: 7px; background: var(--h1); clip-path: polygon(0 0, 100% 50%, 0 100%) }
.swatch.counted { width: 8px; height: 8px; border: 1.5px solid var(--ink); border-radius: 50% }
.swatch.wait { width: 16px; height: 5px; border-top: 2px dotted var(--plain); border-radius: 0 }
.pale { opacity: .6 }
.pale.plain { opacity: .35 }
.banks { display: flex; flex-wrap: wrap; gap: 8px 24px; margin-bottom: 10px }
.banks figure { flex: 0 1 398px; min-width: 0; margin: 0 }
.banks figcaption { margin: 0 0 4px 46px; font-size: 13px }
.banks > p { flex: 1 1 220px; margin: 0; color: var(--faint); font-size: 12.5px }
.banks > p b { color: var(--ink) }

.beside { display: grid; grid-template-columns: repeat(2, minmax(0, 1fr)); gap: 16px; margin-bottom: 10px }
@media (max-width: 800px) { .beside { grid-template-columns: minmax(0, 1fr) } }
pre {
  max-height: 640px; margin: 4px 0 8px; padding: 10px 12px; overflow: auto; border-radius: 6px;
  background: var(--track);
}
pre code { display: block; width: max-content; min-width: 100% }
mark { display: block; background: var(--mark); color: inherit }
summary { padding: 2px 0; cursor: pointer }
.level { margin: 0; padding: 2px 0 2px 1.06em; color: var(--faint) }

text { fill: var(--ink); font-size: 12.5px }
text.strong { font-size: 13px; font-weight: 600 }
text.faint { fill: var(--faint); font-size: 11px }
text.on { fill: var(--on); font-size: 11px; font-weight: 600; text-anchor: middle; pointer-events: none }
text.middle { text-anchor: middle }
text.end { text-anchor: end }
.solid { fill: var(--c) }
.parted { stroke: var(--card); stroke-width: 1.5 }
.tint { fill: var(--c); opacity: .16 }
.track { fill: var(--track) }
.outline { fill: transparent; stroke: var(--c) }
.outline.input { stroke: var(--plain); stroke-dasharray: 4 3 }
.outline.output { stroke-width: 3 }
.edge { fill: none; stroke: var(--plain); stroke-width: 1.3 }
.arrow { fill: var(--plain) }
path.wait { stroke: var(--plain); stroke-width: 2; stroke-dasharray: 2 3 }
path.turn { fill: var(--h1); stroke: var(--card); stroke-width: .8 }
circle.counted { fill: var(--card); stroke: var(--ink); stroke-width: 1.3 }
path.tick { stroke: var(--ink); stroke-width: 1.5 }
"""
