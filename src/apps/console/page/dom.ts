import { INVISIBLE_CHARACTERS, escapeControlCharacters } from '../../../common/escape.ts';

export type Child = Node | string | false | null | undefined;

/** A string with more escapes is not highlighted, because one element per escape would block the main thread. */
const MAX_HIGHLIGHTED_ESCAPES = 200;
const INVISIBLE_SEQUENCE = new RegExp(`((?:(?![\\n\\t])${INVISIBLE_CHARACTERS.source})+)`, 'u');

/** Escapes and highlights each control character, bidirectional mark and invisible character in `text`. */
function renderText(text: string): DocumentFragment {
  const fragment = document.createDocumentFragment();
  let segments = text.split(INVISIBLE_SEQUENCE);
  if (segments.length > 2 * MAX_HIGHLIGHTED_ESCAPES) segments = [escapeControlCharacters(text, '\n\t')];
  for (const [index, segment] of segments.entries()) {
    if (index % 2 === 1) fragment.append(h('span.escape', escapeControlCharacters(segment)));
    else if (segment) fragment.append(segment);
  }
  return fragment;
}

/** Replaces the children of `parent`. Strings pass through `renderText`, so none is parsed as markup. */
export function setChildren<Parent extends Element>(parent: Parent, ...children: (Child | Child[])[]): Parent {
  const fragment = document.createDocumentFragment();
  for (const child of children.flat())
    if (child) fragment.append(typeof child === 'string' ? renderText(child) : child);
  parent.replaceChildren(fragment);
  return parent;
}

type Tags = HTMLElementTagNameMap;

/** Creates an element from a tag name and classes, as in `span.muted.small`. Named by the hyperscript convention. */
export function h<Tag extends keyof Tags>(name: Tag | `${Tag}.${string}`, ...children: (Child | Child[])[]): Tags[Tag] {
  const [tag, ...classes] = name.split('.');
  const element = document.createElement(tag as Tag);
  element.classList.add(...classes);
  return setChildren(element, ...children);
}

export const setProperties = <Target extends Element>(element: Target, properties: Partial<Target>): Target =>
  Object.assign(element, properties);

/** Sets the children of `parent`. Children that are already in order are not moved, so they keep the focus. */
export function reconcileChildren(parent: Element, children: readonly Element[]): void {
  const retainedChildren = new Set(children);
  for (const child of [...parent.children]) if (!retainedChildren.has(child)) child.remove();
  let nextChild = parent.firstElementChild;
  for (const child of children) {
    if (child === nextChild) nextChild = nextChild.nextElementSibling;
    else parent.insertBefore(child, nextChild);
  }
}
