// The Markdown that chat models write, as DOM nodes. Text only ever becomes text nodes: HTML is
// shown as it is spelled, and an image is a link, so that nothing is fetched.

const DEEPEST = 12;
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_{}[\]()#+.!|~<>-])/,
    /(?<!`)(?<ticks>`{1,8})(?!`)(?<code>.{1,2000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})\)/,
    /(?<address>https?:\/\/[^\s<>()`*]{0,2000}[^\s<>()`*.,;:!?'"])/,
    /(?<!\*)(?<stars>\*{1,3})(?<starred>[^\s*](?:.{0,1000}?[^\s*\\])??)\k<stars>(?!\*)/,
    /(?<!\*)\*\*(?<bold>\S.{0,1000}?\S)\*\*(?!\*)/,
    /(?<![\p{L}\p{N}_])(?<bars>_{1,3})(?<barred>[^\s_](?:.{0,1000}?[^\s_])??)\k<bars>(?![\p{L}\p{N}_])/u,
    /~~(?<struck>\S.{0,1000}?)~~/,
  ]
    .map((part) => part.source)
    .join("|"),
  "gsu",
);

export function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

function inline(text, depth = 0) {
  if (depth > DEEPEST) return [text];
  const nodes = [];
  let at = 0;
  for (const found of text.matchAll(INLINE)) {
    nodes.push(text.slice(at, found.index), span(found.groups, depth + 1) ?? found[0]);
    at = found.index + found[0].length;
  }
  return [...nodes, text.slice(at)];
}

function span(parts, depth) {
  if (parts.escaped) return parts.escaped;
  if (parts.code) return element("code", [parts.code]);
  if (parts.address) return link(parts.address, [parts.address]);
  if (parts.target) return link(parts.target, inline(parts.label || parts.target, depth));
  if (parts.struck) return element("s", inline(parts.struck, depth));
  const strength = (parts.stars ?? parts.bars ?? "**").length;
  const inner = inline(parts.starred ?? parts.barred ?? parts.bold, depth);
  if (strength === 1) return element("em", inner);
  return element("strong", strength === 2 ? inner : [element("em", inner)]);
}

function link(href, children) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return null;
  return element("a", children, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
}

const indent = (line) => line.search(/[^ ]|$/);
const dedent = (line, most) => line.slice(Math.min(most, indent(line)));
const cells = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);

function end(lines, from, goesOn) {
  while (from < lines.length && goesOn(lines[from], from)) from += 1;
  return from;
}

// Each kind of block takes the lines and an index. If one starts there, it returns where that
// ends and a function that builds it.
function code(lines, at) {
  const [, margin, fence] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return null;
  const closes = (line) => line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim());
  const last = end(lines, at + 1, (line) => !closes(line));
  const text = lines.slice(at + 1, last).map((line) => dedent(line, margin.length));
  return [last + 1, () => element("pre", [element("code", [text.join("\n")])], { tabIndex: 0 })];
}

function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]) ?? [];
  // The page has the only h1.
  return marks && [at + 1, () => element(`h${Math.min(marks.length + 1, 6)}`, inline(text))];
}

function rule(lines, at) {
  return RULE.test(lines[at]) && [at + 1, () => element("hr")];
}

function quote(lines, at) {
  const last = end(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, last).map((line) => line.replace(QUOTE, ""));
  return last > at && [last, (depth) => element("blockquote", build(inner, depth + 1))];
}

function list(lines, at) {
  const first = ITEM.exec(lines[at]);
  if (!first) return null;
  const within = (line) => !line.trim() || indent(line) > first[1].length + 1;
  const items = [];
  for (let item = first; item && !item[2] === !first[2]; item = ITEM.exec(lines[at] ?? "")) {
    const last = end(lines, at + 1, within);
    const rest = lines.slice(at + 1, last).map((line) => dedent(line, item[0].length));
    items.push([lines[at].slice(item[0].length), ...rest]);
    at = last;
  }
  const made = (depth) => items.map((item) => element("li", build(item, depth + 1)));
  const [tag, properties] = first[2] ? ["ol", { start: Number(first[2]) }] : ["ul", {}];
  return [at, (depth) => element(tag, made(depth), properties)];
}

function table(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return null;
  const rules = cells(lines[at + 1]).map((cell) => cell.trim());
  if (!rules.every((cell) => /^:?-+:?$/.test(cell))) return null;
  const last = end(lines, at + 2, (line) => line.includes("|"));
  const cell = (tag) => (text, column) => {
    const node = element(tag, inline(text.trim().replaceAll("\\|", "|")));
    if (rules[column]?.endsWith(":")) node.style.textAlign = rules[column][0] === ":" ? "center" : "right";
    return node;
  };
  const row = (tag) => (line) => element("tr", cells(line).map(cell(tag)));
  const made = () =>
    element("table", [
      element("thead", [row("th")(lines[at])]),
      element("tbody", lines.slice(at + 2, last).map(row("td"))),
    ]);
  return [last, () => element("div", [made()], { className: "table", tabIndex: 0 })];
}

function marked(lines, at) {
  for (const kind of [code, heading, rule, quote, list, table]) {
    const found = kind(lines, at);
    if (found) return found;
  }
  return null;
}

function paragraph(lines, at) {
  const last = end(lines, at + 1, (line, index) => line.trim() && !marked(lines, index));
  return [last, () => element("p", inline(lines.slice(at, last).join("\n")))];
}

function* blocks(lines) {
  for (let at = 0; (at = end(lines, at, (line) => !line.trim())) < lines.length; ) {
    const [last, make] = marked(lines, at) ?? paragraph(lines, at);
    yield { source: lines.slice(at, last).join("\n"), make };
    at = last;
  }
}

function build(lines, depth) {
  if (depth > DEEPEST) return [element("p", [lines.join("\n")])];
  return Array.from(blocks(lines), ({ make }) => make(depth));
}

const sources = new WeakMap();

// Blocks that have not changed keep their nodes, so a selection outlasts the next token.
export function render(container, text) {
  let old = container.firstChild;
  for (const { source, make } of blocks(text.split(/\r?\n/))) {
    const next = old?.nextSibling;
    if (!old || sources.get(old) !== source) {
      const node = make(0);
      sources.set(node, source);
      if (old) old.replaceWith(node);
      else container.append(node);
    }
    old = next;
  }
  while (old) {
    const next = old.nextSibling;
    old.remove();
    old = next;
  }
}
