// The Markdown that models write, as DOM nodes. No text is ever parsed as HTML, and no image is fetched:
// its address could carry the conversation to a stranger.
"use strict";

function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) node.append(child);
  return node;
}

// Every repeat is bounded, so that a long line of stray marks takes linear time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`{1,2})(?<code>[^`].{0,500}?)\k<ticks>/,
    /!?\[(?<label>[^[\]\n]{0,300})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})\)/,
    /(?<address>https?:\/\/[^\s<>]{0,2000}[^\s<>.,;:!?)'"*])/,
    /\*\*(?<strong>\S.{0,500}?\*?)\*\*/,
    /~~(?<del>\S.{0,500}?)~~/,
    /\*(?<em>[^\s*](?:[^*\n]{0,500}[^\s*])?)\*/,
    /(?<!\w)_(?<underscored>[^\s_][^_\n]{0,500})_(?!\w)/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);
const FENCE = /^\s{0,12}(`{3,20}|~{3,20})[^`]*$/;
const HEADING = /^(#{1,6}) (.*)/;
const RULE = /^(?:-{3,}|\*{3,}|_{3,})\s*$/;
const QUOTE = /^> ?/;
const ITEM = /^( {0,3})(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
const DEEPEST = 8;

function link(target, label) {
  if (!/^(https?:\/\/|mailto:)/i.test(target)) return label;
  return element("a", { href: target, title: target, target: "_blank", rel: "noopener noreferrer" }, label);
}

function inline(text) {
  const nodes = [];
  let done = 0;
  for (const match of text.matchAll(INLINE)) {
    const { escaped, code, label, target, address, strong, del, em, underscored } = match.groups;
    nodes.push(text.slice(done, match.index));
    done = match.index + match[0].length;
    if (escaped) nodes.push(escaped);
    else if (code) nodes.push(element("code", {}, code));
    else if (target || address) nodes.push(link(target ?? address, label || (target ?? address)));
    else nodes.push(element(strong ? "strong" : del ? "del" : "em", {}, inline(strong ?? del ?? em ?? underscored)));
  }
  return [...nodes, text.slice(done)];
}

function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

function blocks(lines, depth) {
  if (depth > DEEPEST) return [element("p", {}, lines.join("\n"))];
  const nodes = [];
  let at = 0;
  const takeWhile = (wanted) => {
    const start = at;
    while (at < lines.length && wanted(lines[at])) at++;
    return lines.slice(start, at);
  };
  const startsTable = () => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");
  const isProse = (line) => line.trim() && ![FENCE, HEADING, RULE, QUOTE, ITEM].some((mark) => mark.test(line));

  function list(first) {
    const node = first[2] ? element("ol", { start: first[2] }) : element("ul");
    for (let item; (item = ITEM.exec(lines[at] ?? "")) && !item[2] === !first[2]; ) {
      const head = lines[at++].slice(item[0].length);
      const rest = takeWhile((line) => !line.trim() || line.startsWith(`${item[1]}  `));
      const indent = new RegExp(`^ {0,${item[0].length}}`);
      node.append(element("li", {}, blocks([head, ...rest.map((line) => line.replace(indent, ""))], depth + 1)));
    }
    return node;
  }

  function row(line, tag) {
    const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", {}, cells.map((cell) => element(tag, {}, inline(cell.trim()))));
  }

  while (at < lines.length) {
    const line = lines[at];
    let match;
    if (!line.trim()) {
      at++;
    } else if ((match = FENCE.exec(line))) {
      at++;
      nodes.push(element("pre", {}, element("code", {}, takeWhile((each) => !each.trim().startsWith(match[1])).join("\n"))));
      at++;
    } else if ((match = HEADING.exec(line))) {
      nodes.push(element(`h${Math.min(match[1].length + 1, 6)}`, {}, inline(match[2])));
      at++;
    } else if (RULE.test(line)) {
      nodes.push(element("hr"));
      at++;
    } else if (QUOTE.test(line)) {
      const quoted = takeWhile((each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, ""));
      nodes.push(element("blockquote", {}, blocks(quoted, depth + 1)));
    } else if ((match = ITEM.exec(line))) {
      nodes.push(list(match));
    } else if (startsTable()) {
      at += 2;
      nodes.push(element("table", {}, row(line, "th"), takeWhile((each) => each.includes("|")).map((each) => row(each, "td"))));
    } else {
      nodes.push(element("p", {}, inline(takeWhile((each) => isProse(each) && !startsTable()).join("\n"))));
    }
  }
  return nodes;
}
