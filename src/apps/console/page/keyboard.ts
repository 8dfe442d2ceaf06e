import { getViewUrl } from './components.ts';

function moveSelection(offset: number): void {
  const rows = [...document.querySelectorAll<HTMLElement>('main .row')];
  const focusedIndex = rows.findIndex((row) => row === document.activeElement);
  const startIndex = focusedIndex === -1 ? rows.findIndex((row) => row.ariaCurrent === 'true') : focusedIndex;
  const row = rows[startIndex + offset];
  row?.focus();
  if (row instanceof HTMLAnchorElement) row.click();
}

/** There is deliberately no shortcut to approve or reject a request. */
export function registerShortcuts(views: readonly string[]): void {
  document.addEventListener('keydown', (event) => {
    const { key, target, ctrlKey, metaKey, altKey } = event;
    if (ctrlKey || metaKey || altKey || !(target instanceof HTMLElement)) return;
    if (target.matches('input, select')) {
      if (key === 'Escape') target.blur();
      return;
    }
    const arrowOffsets = target.matches('.row') ? { ArrowDown: 1, ArrowUp: -1 } : {};
    const offset = ({ j: 1, k: -1, ...arrowOffsets } as Partial<Record<string, number>>)[key];
    const view = views[Number(key) - 1];
    if (offset) moveSelection(offset);
    else if (view) location.hash = getViewUrl(view);
    else if (key === '/') document.querySelector<HTMLElement>('main .toolbar input')?.focus();
    else return;
    event.preventDefault();
  });
}
