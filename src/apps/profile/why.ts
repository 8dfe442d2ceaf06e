import { Refusal } from '../../common/protocol/refusal.ts';
import { quoteText } from '../../common/protocol/validation.ts';
import { FsDependencyTracker, type Symlink } from '../../os/fs-dependency-tracker.ts';
import { isWithin } from '../../os/paths.ts';
import { parseTarget } from '../../policy/network/destination.ts';
import { type NetworkDecision, NetworkRules } from '../../policy/network/rules.ts';
import { findCoveringGrant } from '../../policy/plan.ts';
import { formatRule } from '../../policy/policy.ts';
import { findMissingSymlinks } from '../../policy/symlinks.ts';
import { decideAccess } from '../../workspace/rules/decide-access.ts';
import { createSocketDenial, isScratchPath, createNotGrantedDenial } from '../../workspace/rules/grant-denials.ts';
import { createDenial } from '../../workspace/rules/guard.ts';
import type { PathInspector } from '../../workspace/rules/path-inspector.ts';
import type { ResolvedPolicy } from './resolved-policy.ts';

export type AccessOperation = 'read' | 'write' | 'connect';

export interface Decision extends NetworkDecision {
  /** The target, with symlinks resolved. */
  readonly target: string;
  /** `file:line` of the rule, if a policy defines it. */
  readonly origin?: string | undefined;
}

/** The rule that refuses an operation, with its hint. */
type DenialReason = Pick<NetworkDecision, 'rule' | 'hint'>;

const createDeniedDecision = ({ rule, hint }: DenialReason): NetworkDecision => ({ allowed: false, rule, hint });

/** Returns a denied decision if a job cannot follow `links`, regardless of its access to their target. */
function checkSymlinks(inspector: PathInspector, links: readonly Symlink[]): NetworkDecision | undefined {
  const guard = links.map(({ path }) => inspector.inspect(path).guards.hide).find((rule) => rule?.mode === 'always');
  const [missingLink] = findMissingSymlinks(inspector.plan, links);
  const blockingLink = guard
    ? `the hidden ${guard.path}`
    : `the symlink ${missingLink?.path ?? ''}, which no grant covers`;
  const hint = `The path resolves through ${blockingLink}. The resolved path is allowed.`;
  return (guard ?? missingLink) && createDeniedDecision({ rule: guard?.rule ?? 'filesystem.read', hint });
}

/** Returns the denial of the `hide` or `protect` rule that restricts `operation` on `path`, if any. */
function findGuardDenial(inspector: PathInspector, operation: AccessOperation, path: string): DenialReason | undefined {
  const { plan } = inspector;
  const state = inspector.inspect(path);
  const { guards, type } = state;
  if (operation === 'write') {
    const effect = decideAccess('write', state);
    if (effect === 'refuse') return inspector.createWriteDenial(path, guards);
    if (effect === 'allow' || !guards.protect) return undefined;
    const effectText =
      'The write is quarantined: later jobs read it, and it reaches the host only if it is safe or you restore it.';
    return inspector.createWriteDenial(path, { protect: guards.protect }, effectText);
  }
  if (guards.hide && type === 'absent')
    return createDenial(plan, guards, 'read', path, 'It does not exist, and is hidden once created on the host.');
  const readView = inspector.getReadView(state);
  if (!readView.withholdsContent) return undefined;
  const { rule } = inspector.createReadDenial(state, readView);
  const effectText = readView.file && 'It is hidden, so a job reads a stand-in without its secrets.';
  return createDenial(plan, { hide: guards.hide ?? { mode: 'uncommitted', rule, path } }, 'read', path, effectText);
}

function decidePathAccess(inspector: PathInspector, operation: AccessOperation, path: string): NetworkDecision {
  const { plan, rules } = inspector;
  const grant = findCoveringGrant(plan, path);
  const isGranted = grant && (operation !== 'write' || grant.access === 'write');
  const guardDenial = isGranted && rules.isGuarded(path) && findGuardDenial(inspector, operation, path);
  if (guardDenial) return createDeniedDecision(guardDenial);
  if (operation === 'connect')
    return grant?.source === 'socket'
      ? { allowed: true, rule: grant.rule, hint: 'The socket is granted.' }
      : createDeniedDecision(createSocketDenial(path));
  if (isGranted) return { allowed: true, rule: grant.rule, hint: `${grant.path} is granted.` };
  const isSandboxPath =
    isScratchPath(plan, path) ||
    plan.files.some((file) => file.path === path) ||
    ['/dev', '/proc'].some((mountPoint) => isWithin(path, mountPoint));
  const { rule, hint } = createNotGrantedDenial(plan, operation, path);
  const notice = isSandboxPath ? "In the sandbox, this path does not refer to the host's file. " : '';
  return { allowed: false, rule, hint: notice + hint };
}

/** Decides whether a job may apply `operation` to `input` (an absolute path or network address), and by which rule. */
export function explainAccess(resolvedPolicy: ResolvedPolicy, operation: AccessOperation, input: string): Decision {
  const { network, policy } = resolvedPolicy.plan;
  if (operation === 'connect' && !input.startsWith('/')) {
    const target = parseTarget(input, 443);
    const expected = 'a host, a host:port or the absolute path of a socket';
    if (!target) throw new Refusal('INVALID_REQUEST', `${quoteText(input)} is not ${expected}.`);
    return { target: `${target.host}:${target.port}`, ...new NetworkRules(network).checkTarget(target) };
  }
  const { inspector } = resolvedPolicy;
  const { path, links } = new FsDependencyTracker().resolvePath(input);
  inspector.refresh(path);
  const targetDecision = decidePathAccess(inspector, operation, path);
  const decision = (targetDecision.allowed && checkSymlinks(inspector, links)) || targetDecision;
  const rules = [policy.read, policy.write, policy.sockets, policy.hide, policy.hideUncommitted, policy.protect].flat();
  return { target: path, ...decision, origin: rules.findLast((rule) => formatRule(rule) === decision.rule)?.origin };
}
