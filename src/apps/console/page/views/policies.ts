import * as ui from '../components.ts';
import { type Child, setChildren, h, setProperties } from '../dom.ts';
import { sendQuery } from '../requests.ts';

/** A section with more characters is initially collapsed. */
const MAX_EXPANDED_CHARACTERS = 1200;

function renderSection([title, lines]: [string, string[]]): HTMLElement {
  const isWarning = title === 'Warnings';
  const summary = h('summary', title, lines.length > 1 && h('small', String(lines.length)));
  const items = lines.map((line) => h('li', line));
  const section = h(isWarning ? 'details.section.warn' : 'details.section', summary, h('ul', items));
  return setProperties(section, { open: isWarning || lines.join().length < MAX_EXPANDED_CHARACTERS });
}

export function createPoliciesView(): ui.View {
  const list = new ui.ItemList('policies', 'Policies');
  const detail = setProperties(h('article.detail'), { tabIndex: 0 });
  const loadContent = ui.createLoader(detail);
  const workspaceInput = ui.createInput('Workspace');
  const body = h('div.split.narrow', list.element, detail);
  let names: string[] = [];
  let selectedName: string | undefined, renderedName: string | undefined;

  function compilePolicy(): void {
    const policy = renderedName;
    if (policy === undefined) return;
    loadContent(async (): Promise<Child[]> => {
      const workspace = policy === 'sealed' ? '' : workspaceInput.value;
      const sections = await sendQuery('profile', { policy, workspace });
      return [h('h2', policy), ...Object.entries(sections).map(renderSection)];
    });
  }

  function updateView(itemId: string | undefined): void {
    selectedName = itemId;
    const currentName = itemId ?? names.find((name) => name === 'workspace');
    const rows = names.map((name) => ({ id: name, key: name, renderCells: () => [h('span.title', name)] }));
    list.renderRows(rows, currentName);
    if (names.length === 0 || currentName === renderedName) return;
    renderedName = currentName;
    compilePolicy();
  }

  async function loadPolicyNames(): Promise<void> {
    ({ names, workspace: workspaceInput.value } = await sendQuery('policies', {}));
    updateView(selectedName);
  }

  loadPolicyNames().catch((error: unknown) => setChildren(detail, ui.createErrorAlert(error)));
  const compileButton = ui.createButton('Compile', compilePolicy);
  const toolbar = ui.createForm(compilePolicy, h('small', 'As applied to'), workspaceInput, compileButton);
  return { element: h('section.view', ui.createHeading('Policies', toolbar), body), updateView };
}
