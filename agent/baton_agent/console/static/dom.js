// Views describe elements, and `patch` changes only what differs, so focus, typing and selections outlast a refresh.
// A string always becomes a text node.

const SVG = "http://www.w3.org/2000/svg";
const described = new WeakMap();

// `selector` is "tag.class.class". A function among the props is a handler, and `key` names an item of a list.
export function h(selector, props, ...children) {
  const [tag, ...classes] = selector.split(".");
  const names = [...classes, props?.class].filter(Boolean).join(" ");
  return { tag, props: { ...props, class: names || null }, children };
}

export function patch(parent, children) {
  // What is left out keeps its number, so that its neighbours keep their elements when it comes and goes.
  const wanted = children
    .flatMap((child, slot) => [child].flat(Infinity).map((each, index) => [each, `${slot}.${index}`]))
    .filter(([child]) => child !== null && child !== undefined && child !== false && child !== "")
    .map(([child, place]) => [child, `${child.tag} ${child.props?.key ?? place}`]);
  const kept = new Map([...parent.childNodes].map((node) => [described.get(node)?.key, node]));
  const nodes = wanted.map(([child, key]) => {
    const node = kept.get(key) ?? create(parent, child);
    kept.delete(key);
    return node;
  });
  const staying = new Set(nodes);
  for (const node of [...parent.childNodes]) if (!staying.has(node)) node.remove();
  let next = parent.firstChild;
  nodes.forEach((node, index) => {
    const [child, key] = wanted[index];
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    if (child.tag) {
      setProps(node, described.get(node)?.props ?? {}, child.props);
      patch(node, child.children);
    } else setText(node, String(child));
    described.set(node, { key, props: child.props });
  });
}

function create(parent, child) {
  if (!child.tag) return document.createTextNode("");
  return document.createElementNS(child.tag === "svg" ? SVG : parent.namespaceURI, child.tag);
}

function setText(node, text) {
  if (text === node.data) return;
  if (text.startsWith(node.data)) node.appendData(text.slice(node.data.length));
  else node.data = text;
}

function setProps(element, before, now) {
  for (const name of Object.keys({ ...before, ...now })) {
    const value = now[name];
    if (name === "key" || value === before[name]) continue;
    if (name.startsWith("on")) element[name] = value;
    // The page's policy allows no style attribute, but it does allow this.
    else if (name === "style") element.style.cssText = value ?? "";
    else if (value === null || value === undefined || value === false) element.removeAttribute(name);
    else element.setAttribute(name, value === true ? "" : value);
  }
}
