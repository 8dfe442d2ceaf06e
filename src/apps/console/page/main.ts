import { createEmptyState, createHeading, type View } from './components.ts';
import { setChildren, h } from './dom.ts';
import { Frame } from './frame.ts';
import { registerShortcuts } from './keyboard.ts';
import { signIn } from './requests.ts';
import { Store, syncStore } from './store.ts';
import { createApprovalsView } from './views/approvals.ts';
import { createAuditLogView } from './views/audit-log.ts';
import { createBudgetsView } from './views/budgets.ts';
import { createJobsView } from './views/jobs.ts';
import { createPoliciesView } from './views/policies.ts';
import { createStagedView } from './views/staged.ts';

/** `role` is the role that a view requires. An owner can open every view. */
const VIEWS_BY_NAME = new Map<string, { title: string; createView: (store: Store) => View; role?: 'agent' | 'owner' }>([
  ['jobs', { title: 'Jobs', createView: createJobsView, role: 'owner' }],
  ['approvals', { title: 'Approvals', createView: createApprovalsView }],
  ['staged', { title: 'Staged changes', createView: createStagedView, role: 'agent' }],
  ['ledger', { title: 'Ledger', createView: createAuditLogView, role: 'owner' }],
  ['policies', { title: 'Policies', createView: createPoliciesView, role: 'owner' }],
  ['budgets', { title: 'Budgets', createView: createBudgetsView, role: 'agent' }],
]);

function parseRoute({ identity, isOwner }: Store): { name: string; itemId: string | undefined } {
  const [, name = '', itemId] = location.hash.split('/');
  const decodedId = itemId && (new URLSearchParams(`item=${itemId}`).get('item') ?? undefined);
  if (VIEWS_BY_NAME.has(name)) return { name, itemId: decodedId };
  return { name: identity && !isOwner ? 'approvals' : 'jobs', itemId: undefined };
}

function openView(store: Store, name: string): View {
  const { title = '', createView, role } = VIEWS_BY_NAME.get(name) ?? {};
  // With no daemon, the identity is unknown, and only the server checks the role.
  const isAllowed = !role || !store.identity || store.isOwner || store.identity.roles.includes(role);
  if (createView && isAllowed) return createView(store);
  const explanation = `This view requires the role “${role ?? ''}”. Start the console with such a principal’s token in CORDON_TOKEN.`;
  const element = h('section.view', createHeading(title), createEmptyState('Access denied', explanation));
  return { element, updateView: () => undefined };
}

/** Limits `renderPage` to a third of the elapsed time, so that the page stays responsive at a high output rate. */
function throttleRendering(renderPage: () => void): () => void {
  let [isScheduled, nextRenderTime] = [false, 0];
  const runTimedRender = (): void => {
    const startTime = performance.now();
    isScheduled = false;
    renderPage();
    nextRenderTime = startTime + 3 * (performance.now() - startTime);
  };
  return () => {
    if (!isScheduled) setTimeout(runTimedRender, nextRenderTime - performance.now());
    isScheduled = true;
  };
}

function main(): void {
  const store = new Store();
  const frame = new Frame(new Map([...VIEWS_BY_NAME].map(([name, { title }]) => [name, title])));
  const instructions =
    'Each link is single-use. Press Enter in the terminal where the console runs, and open the link that it prints.';
  const signedOutPage = h('main.standalone', createEmptyState('This page needs a new link', instructions));
  let currentView: { key: string; view: View } | undefined;

  const renderPage = (): void => {
    const { name, itemId } = parseRoute(store);
    const root = store.offlineReason?.code === 'SIGNED_OUT' ? signedOutPage : frame.element;
    if (!root.isConnected) setChildren(document.body, root);
    frame.renderState(store, name);
    if (!store.identity && !store.offlineReason) return;
    const key = JSON.stringify([name, store.identity]);
    if (currentView?.key !== key) {
      currentView = { key, view: openView(store, name) };
      setChildren(frame.main, currentView.view.element);
    }
    currentView.view.updateView(itemId);
  };
  store.onChange = throttleRendering(renderPage);
  setInterval(store.onChange, 1000);
  addEventListener('hashchange', () => (location.hash.startsWith('#token=') ? location.reload() : renderPage()));
  registerShortcuts([...VIEWS_BY_NAME.keys()]);
  void syncStore(store);
}

const token = new URLSearchParams(location.hash.slice(1)).get('token');
if (token !== null) {
  history.replaceState(null, '', '/');
  await signIn(token);
}
main();
