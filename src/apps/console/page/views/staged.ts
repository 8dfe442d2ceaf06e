import { formatFoldedCount } from '../../../../common/change-summary.ts';
import type { Change, SandboxInfo } from '../../../../common/protocol/results.ts';
import * as ui from '../components.ts';
import { reconcileChildren, type Child, h, setProperties } from '../dom.ts';
import { formatCount, formatTimestamp } from '../format.ts';
import { sendQuery } from '../requests.ts';
import type { Store } from '../store.ts';

const MAX_LISTED_CHANGES = 500;
const MAX_PATCH_LINES = 5000;
const LINE_CLASSES: Partial<Record<string, string>> = { '+': 'added', '-': 'removed', '@': 'hunk' };
const CHANGE_TONES = { added: 'success', modified: 'info', deleted: 'error' } as const;

const createRow = ({ sandbox, state, workspace, opened }: SandboxInfo): ui.Row => ({
  id: sandbox,
  key: state,
  renderCells: () => [
    h('span.title', workspace?.split('/').findLast(Boolean)),
    h('span.badges', ui.createBadge(state === 'open' ? 'info' : 'plain', state)),
    h('small', h('code', sandbox)),
    h('small.end', formatTimestamp(opened)),
  ],
});

/** Each content line has a prefix character, so file content cannot imitate a `diff --git` header. */
function renderPatch(patch: string): HTMLElement[] {
  const lines = patch.replace(/\n$/, '').split('\n');
  const elements: HTMLElement[] = [];
  let fileElement: HTMLElement | undefined;
  let isInHunk = false;
  for (const line of patch ? lines.slice(0, MAX_PATCH_LINES) : []) {
    if (line.startsWith('diff --git ')) {
      const names = line.slice('diff --git '.length);
      fileElement = h('div.file', h('h3', /^a\/(.*) b\/\1$/s.exec(names)?.[1] ?? names));
      elements.push(fileElement);
      isInHunk = false;
    } else if (fileElement) {
      isInHunk ||= line.startsWith('@@');
      const kind = isInHunk ? (LINE_CLASSES[line.charAt(0)] ?? 'context') : 'hunk';
      if (isInHunk || !/^(?:---|\+\+\+) /.test(line)) fileElement.append(h(`div.line.${kind}` as 'div', line));
    } else elements.push(h('p.note.warn', line.replace(/^# /, '')));
  }
  if (lines.length <= MAX_PATCH_LINES) return elements;
  const warning = `${formatCount(lines.length - MAX_PATCH_LINES, 'more line')} not shown. Choose one file, or use “cordon sandbox diff”.`;
  return [h('p.note.warn', warning), ...elements];
}

function renderChanges(sandbox: string, changes: Change[]): Child[] {
  const patch = h('div.patch');
  const loadContent = ui.createLoader(patch);
  const selectChange = (selectedButton: HTMLElement | undefined, paths?: string[]): void => {
    for (const button of buttons) button.ariaPressed = String(button === selectedButton);
    loadContent(async () => renderPatch(await sendQuery('diff', { sandbox, paths })));
  };
  const buttons = changes.slice(0, MAX_LISTED_CHANGES).map((change) => {
    const { path, kind } = change;
    const button = h(
      'button.change',
      h('span', ui.createBadge(CHANGE_TONES[kind], kind)),
      h('code', path + formatFoldedCount(change)),
    );
    return setProperties(button, {
      onclick: () => (button.ariaPressed === 'true' ? selectChange(undefined) : selectChange(button, [path])),
    });
  });
  selectChange(undefined);
  const omittedCount = changes.length - buttons.length;
  const commands = ['apply', 'discard'].map((verb) => h('code', `cordon sandbox ${verb} ${sandbox}`));
  return [
    h('div.changes', buttons, omittedCount > 0 && h('small', `and ${omittedCount} more`)),
    h('p.commands', 'Apply them with ', commands[0], ' or discard them with ', commands[1]),
    patch,
  ];
}

export function createStagedView(store: Store): ui.View {
  const list = new ui.ItemList('staged', 'Sandboxes with staged changes');
  const detail = h('article.detail');
  const loadContent = ui.createLoader(detail);
  const splitPane = h('div.split.medium', list.element, detail);
  const explanation = 'A staged job’s writes are listed here for review before they reach the host:';
  const example = 'cordon run --staged -- npx prettier --write .';
  const emptyState = ui.createEmptyState('No staged changes', explanation, example);
  const element = h('section.view');
  let body: HTMLElement = h('div');
  let sandboxes: SandboxInfo[] = [];
  let selectedId: string | undefined, renderedId: string | undefined;

  async function refreshSandboxes(): Promise<void> {
    try {
      sandboxes = (await sendQuery('staged', {})).sort((a, b) => b.opened.localeCompare(a.opened));
      body = sandboxes.length > 0 ? splitPane : emptyState;
    } catch (error) {
      body = h('div.page', ui.createErrorAlert(error));
    }
    renderSandboxes();
  }

  /** The displayed patch is fetched again only on a new selection or Refresh, so it does not change during review. */
  function renderSandboxes(): void {
    const findSandbox = (id: string | undefined) => sandboxes.find(({ sandbox }) => sandbox === id);
    const currentSandbox = findSandbox(selectedId) ?? findSandbox(renderedId) ?? sandboxes[0];
    reconcileChildren(element, [heading, body]);
    list.renderRows(sandboxes.map(createRow), currentSandbox?.sandbox);
    if (!currentSandbox || currentSandbox.sandbox === renderedId) return;
    const { sandbox, workspace } = currentSandbox;
    renderedId = sandbox;
    loadContent(async () => {
      const changes = await sendQuery('changes', { sandbox });
      const title = h('h2', formatCount(changes.length, 'change'), h('span.muted', ' to '), h('code', workspace));
      return [title, ...(changes.length > 0 ? renderChanges(sandbox, changes) : [])];
    });
  }

  const refreshButton = ui.createButton('Refresh', () => {
    [selectedId, renderedId] = [renderedId, undefined];
    void refreshSandboxes();
  });
  const heading = ui.createHeading('Staged changes', h('div.toolbar', refreshButton));
  const refreshIfStale = ui.createRefresher(store, () => void refreshSandboxes());
  function updateView(itemId: string | undefined): void {
    selectedId = itemId ?? selectedId;
    refreshIfStale();
    renderSandboxes();
  }
  return { element, updateView };
}
