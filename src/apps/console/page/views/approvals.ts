import type { PendingApproval } from '../../../../common/protocol/access.ts';
import * as ui from '../components.ts';
import { reconcileChildren, setChildren, h, setProperties } from '../dom.ts';
import { formatWholeSeconds } from '../format.ts';
import { sendQuery } from '../requests.ts';
import type { Store } from '../store.ts';

const MAX_RESOLVED_CARDS = 50;

/** One approval request. A decided card keeps its position and size, so no other card moves under the pointer. */
class ApprovalCard {
  readonly element: HTMLElement;
  readonly #request: PendingApproval;
  readonly #statusElement = setProperties(h('span.end'), { tabIndex: -1 });
  readonly #reasonInput = ui.createInput('Reason for a rejection (optional)', { maxLength: 1000 });
  readonly #controls = h('fieldset.actions', this.#reasonInput);
  readonly #errorElement = h('div');
  #decision: [ui.Tone, string] | undefined;

  constructor(request: PendingApproval, canDecide: boolean) {
    this.#request = request;
    this.#controls.append(
      ui.createButton('Reject', () => void this.#sendDecision(false), 'danger'),
      ui.createButton('Approve', () => void this.#sendDecision(true), 'primary'),
    );
    const heading = h('h2', request.principal, ' ', h('code.muted', request.approval));
    const title = h('div.title-row', heading, this.#statusElement);
    const footer = canDecide ? this.#controls : h('p.muted', 'Only an approver can decide this request.');
    this.element = h('article.card', title, h('pre.request', request.text), footer, this.#errorElement);
  }

  renderState(isPending: boolean): void {
    const remainingTime = formatWholeSeconds(Date.parse(this.#request.expires) - Date.now());
    const [tone, text] =
      this.#decision ?? (isPending ? ['warn', `expires in ${remainingTime}`] : ['plain', 'no longer pending']);
    if (this.#statusElement.textContent !== text) setChildren(this.#statusElement, ui.createBadge(tone, text));
    this.#controls.disabled = !isPending || this.#decision !== undefined;
    this.element.classList.toggle('resolved', this.#controls.disabled);
  }

  async #sendDecision(isApproved: boolean): Promise<void> {
    const { approval, fingerprint } = this.#request;
    const message = isApproved ? undefined : this.#reasonInput.value.trim() || undefined;
    this.#setDecision(['plain', 'sending']);
    try {
      await sendQuery('decide', { approval, fingerprint, approve: isApproved, message });
      this.#setDecision(isApproved ? ['success', 'approved'] : ['error', 'rejected']);
      setChildren(this.#errorElement);
    } catch (error) {
      this.#setDecision(undefined);
      setChildren(this.#errorElement, ui.createErrorAlert(error));
    }
  }

  #setDecision(decision: [ui.Tone, string] | undefined): void {
    this.#decision = decision;
    this.#statusElement.focus({ preventScroll: true });
    this.renderState(true);
  }
}

export function createApprovalsView(store: Store): ui.View {
  const cards = new Map<string, ApprovalCard>();
  const body = h('div.page');
  const emptyState = ui.createEmptyState(
    'No pending approvals',
    'A job requires approval if it calls a tool with side effects, or uses a policy or a secret that the configuration lists:',
    'approvals:\n  policies: [deploy]\n  secrets: [BILLING_KEY]',
  );

  function updateView(): void {
    const canDecide = store.isOwner || (store.identity?.roles.includes('approver') ?? false);
    const pendingIds = new Set(store.approvals.map(({ approval }) => approval));
    const resolvedIds = [...cards.keys()].filter((id) => !pendingIds.has(id));
    if (!body.matches(':hover')) for (const id of resolvedIds.slice(0, -MAX_RESOLVED_CARDS)) cards.delete(id);
    for (const request of store.approvals)
      if (!cards.has(request.approval)) cards.set(request.approval, new ApprovalCard(request, canDecide));
    for (const [id, card] of cards) card.renderState(pendingIds.has(id));
    reconcileChildren(body, cards.size > 0 ? [...cards.values()].map(({ element }) => element) : [emptyState]);
  }
  return { element: h('section.view', ui.createHeading('Approvals'), body), updateView };
}
