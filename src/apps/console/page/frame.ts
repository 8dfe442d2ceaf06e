import type { Health } from '../../../common/protocol/monitoring.ts';
import { getViewUrl, type Tone } from './components.ts';
import { setChildren, h, setProperties } from './dom.ts';
import type { Store } from './store.ts';

const HEALTH_CHECK_MESSAGES: Record<keyof Health['checks'], string> = {
  accepting: 'The daemon is stopping.',
  backend: 'No backend can confine a job, so every job is refused. Run “cordon doctor” for the cause.',
  build: 'The installation was replaced, so new jobs may fail. Restart the daemon with “cordon stop”.',
  ledger: 'The audit log cannot be written, so every job is refused. The daemon’s log has the cause.',
};

function getConnectionStatus(store: Store): { tone: Tone; label: string; notice?: string } {
  const { offlineReason, health, identity } = store;
  if (offlineReason?.code === 'NO_CONSOLE')
    return { tone: 'error', label: 'Console stopped', notice: 'The console has stopped. Run “cordon console” again.' };
  if (offlineReason?.code === 'NO_DAEMON' || offlineReason?.code === 'CONNECTION_LOST') {
    const notice = 'The daemon is not running. This page reconnects when it restarts.';
    return { tone: 'warn', label: 'No daemon', notice };
  }
  if (offlineReason) return { tone: 'error', label: 'Not connected', notice: offlineReason.message };
  const checkNames = Object.keys(HEALTH_CHECK_MESSAGES) as (keyof Health['checks'])[];
  const failedCheck = checkNames.find((name) => health?.checks[name] === false);
  if (failedCheck) return { tone: 'error', label: 'Unhealthy', notice: HEALTH_CHECK_MESSAGES[failedCheck] };
  return identity ? { tone: 'success', label: 'Connected' } : { tone: 'plain', label: 'Connecting' };
}

/** The layout around the current view: navigation and daemon status. */
export class Frame {
  readonly main = h('main');
  readonly element: HTMLElement;
  readonly #tabs;
  readonly #status = h('div.status');
  readonly #notice = setProperties(h('div.notice'), { role: 'status' });
  #renderedKey = '';

  constructor(titles: ReadonlyMap<string, string>) {
    this.#tabs = [...titles].map(([view, title], index) => {
      const badge = h('span.count');
      const link = setProperties(h('a', title, badge), { href: getViewUrl(view), ariaKeyShortcuts: String(index + 1) });
      return { view, title, badge, link };
    });
    const brand = h('div.brand', setProperties(h('img'), { src: '/icon.svg', alt: '' }), 'Cordon');
    const links = this.#tabs.map(({ link }) => link);
    const shortcuts = [`1–${titles.size}`, 'j k', '/'].map((key, index) =>
      h('span', h('kbd', key), ['views', 'move', 'search'][index]),
    );
    const navigation = setProperties(h('nav', links), { ariaLabel: 'Views' });
    const sidebar = h('aside', brand, navigation, h('div.shortcuts', shortcuts), this.#status);
    this.element = h('div.frame', sidebar, h('div.content', this.#notice, this.main));
  }

  renderState(store: Store, currentView: string): void {
    const { approvals, jobs, offlineReason, identity, version } = store;
    const activeJobCount = offlineReason ? 0 : [...jobs.values()].filter(({ job }) => !job.ending).length;
    const { tone, label, notice } = getConnectionStatus(store);
    const renderKey = JSON.stringify([currentView, activeJobCount, approvals.length, label, notice, identity, version]);
    if (renderKey === this.#renderedKey) return;
    this.#renderedKey = renderKey;
    for (const { view, title, badge, link } of this.#tabs) {
      const badgeCount = { jobs: activeJobCount, approvals: approvals.length }[view];
      setChildren(badge, badgeCount ? String(badgeCount) : '').classList.toggle('urgent', view === 'approvals');
      link.ariaCurrent = view === currentView ? 'page' : null;
      if (view === currentView)
        document.title = `${approvals.length > 0 ? `(${approvals.length}) ` : ''}${title} · Cordon`;
    }
    const identityLabel = identity && h('small', `${identity.principal} · Cordon ${version}`);
    setChildren(this.#status, h('span', h(`span.dot.${tone}` as 'span'), label), identityLabel);
    setChildren(this.#notice, notice).className = `notice ${tone}`;
  }
}
