/** UI components shared by the views. */
import { reconcileChildren, type Child, setChildren, h, setProperties } from './dom.ts';
import { toErrorInfo } from './requests.ts';
import type { Store } from './store.ts';

export interface View {
  readonly element: HTMLElement;
  /** Called on open, every second, and when the store or the URL changes. `itemId` is from the URL fragment. */
  updateView(itemId: string | undefined): void;
}

export type Tone = 'success' | 'error' | 'warn' | 'info' | 'plain';

export const getViewUrl = (view: string, itemId?: string): string =>
  itemId === undefined ? `#/${view}` : `#/${view}/${encodeURIComponent(itemId)}`;

export const createBadge = (tone: Tone, text: string): HTMLElement => h(`span.badge.${tone}` as 'span', text);

export const createButton = (label: string, onclick: () => void, kind = 'plain'): HTMLButtonElement =>
  setProperties(h(`button.${kind}` as 'button', label), { type: 'button', onclick });

export function createInput(label: string, properties: Partial<HTMLInputElement> = {}): HTMLInputElement {
  const defaults = { ariaLabel: label, placeholder: label, spellcheck: false, autocomplete: 'off' } as const;
  return setProperties(h('input'), { ...defaults, ...properties });
}

export function createForm(onSubmit: () => void, ...children: Child[]): HTMLFormElement {
  const element = h('form.toolbar', ...children);
  element.addEventListener('submit', (event) => {
    event.preventDefault();
    onSubmit();
  });
  return element;
}

export const createHeading = (title: string, ...controls: Child[]): HTMLElement =>
  h('header.bar', h('h1', title), ...controls);

export const createEmptyState = (title: string, explanation: string, example?: string): HTMLElement =>
  h('div.empty', h('h2', title), h('p', explanation), example && h('pre', example));

export const createErrorAlert = (error: unknown): HTMLElement =>
  setProperties(h('p.note.error', toErrorInfo(error).message), { role: 'alert' });

/** Returns a function that renders an asynchronous result into `target`. Only the latest load is rendered. */
export function createLoader(target: HTMLElement): (renderContent: () => Promise<Child | Child[]>) => void {
  let latestLoadId = 0;
  return (renderContent) => {
    const loadId = ++latestLoadId;
    target.ariaBusy = 'true';
    void renderContent()
      .catch(createErrorAlert)
      .then((content) => {
        if (loadId !== latestLoadId) return;
        setChildren(target, content);
        target.ariaBusy = 'false';
      });
  };
}

const MIN_REFRESH_INTERVAL_MS = 3000;

/**
 * Returns a function that calls `refreshView` if `store.revision` has changed. Throttled, because each query appends an
 * audit record.
 */
export function createRefresher(store: Store, refreshView: () => void): () => void {
  let lastRefresh = { revision: -1, time: -Infinity };
  return () => {
    const isThrottled = performance.now() - lastRefresh.time < MIN_REFRESH_INTERVAL_MS;
    if (store.revision === lastRefresh.revision || document.hidden || isThrottled) return;
    lastRefresh = { revision: store.revision, time: performance.now() };
    refreshView();
  };
}

export interface Row {
  readonly id: string;
  /** The row is rendered again only when `key` changes. */
  readonly key: string;
  renderCells(): Child[];
}

/** A list of links to a view's items, with at most one item selected. */
export class ItemList {
  readonly element: HTMLElement;
  readonly #view: string;
  #links = new Map<string, { link: HTMLAnchorElement; key: string }>();

  constructor(view: string, label: string) {
    this.#view = view;
    this.element = setProperties(h('nav.list'), { ariaLabel: label });
  }

  renderRows(rows: readonly Row[], selectedId: string | undefined): void {
    const previousLinks = this.#links;
    this.#links = new Map();
    // Roving tabindex: the list is one tab stop, and the arrow keys move within it.
    const tabStopRow = rows.find(({ id }) => id === selectedId) ?? rows[0];
    const links = rows.map((row) => {
      const { link = h('a.row'), key } = previousLinks.get(row.id) ?? {};
      if (key !== row.key) setChildren(link, row.renderCells()).href = getViewUrl(this.#view, row.id);
      this.#links.set(row.id, { link, key: row.key });
      const ariaCurrent = row.id === selectedId ? 'true' : null;
      return setProperties(link, { ariaCurrent, tabIndex: row === tabStopRow ? 0 : -1 });
    });
    reconcileChildren(this.element, links);
  }
}
