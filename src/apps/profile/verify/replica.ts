/**
 * Applies the policy to a temporary copy of the host's directory layout. Probes can create, change and remove canaries
 * there, with no access to the user's files.
 */
import { chmodSync, mkdirSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { escape } from 'minimatch';
import { CANARY_TEXT } from '../../../../guest/prober/operations.ts';
import { FsDependencyTracker } from '../../../os/fs-dependency-tracker.ts';
import { isWithin, tryLstat } from '../../../os/paths.ts';
import { getGrantPath } from '../../../policy/policy-grants.ts';
import type { Plan } from '../../../policy/plan.ts';
import type { Policy, Rule } from '../../../policy/policy.ts';
import { type PlanHost, resolvePlan } from '../../../policy/resolve.ts';
import type { CanaryServers } from './servers.ts';

/** Returns the host path that `rule` grants, with symlinks resolved. */
export const resolveGrantPath = ({ account, workspace }: Plan, rule: Rule): string =>
  new FsDependencyTracker().resolvePath(getGrantPath(rule, account.home, workspace?.path)).path;

export class Replica {
  readonly root: string;
  readonly hostPlan: Plan;
  /** Maps each rule that was rebased onto `root` to the original rule. */
  readonly #originalRules = new Map<Rule, Rule>();

  constructor(root: string, hostPlan: Plan) {
    this.root = root;
    this.hostPlan = hostPlan;
  }

  getGrantPath(rule: Rule): string {
    return join(this.root, resolveGrantPath(this.hostPlan, rule));
  }

  getOriginalRule(rule: Rule): Rule {
    return this.#originalRules.get(rule) ?? rule;
  }

  /** Creates a file or directory unless `path` exists. Returns false if an ancestor is a file. */
  createCanary(path: string, kind: 'file' | 'directory', content = CANARY_TEXT): boolean {
    if (!isWithin(path, this.root)) throw new Error(`canary path ${path} is outside the replica ${this.root}`);
    try {
      mkdirSync(kind === 'file' ? dirname(path) : path, { recursive: true });
      if (!tryLstat(path)) writeFileSync(path, content, { flag: 'wx' });
      if (kind === 'file' && tryLstat(path)?.isFile()) chmodSync(path, 0o644);
      return true;
    } catch {
      return false;
    }
  }

  /** Creates the workspace, the home directory and the granted paths, and resolves the policy over them. */
  async createPlan(host: PlanHost, servers: CanaryServers): Promise<Plan> {
    const { policy, account, workspace, network } = this.hostPlan;
    const home = join(this.root, new FsDependencyTracker().resolvePath(account.home).path);
    const directory = workspace && join(this.root, workspace.path);
    for (const path of [home, directory ?? home]) this.createCanary(path, 'directory');
    for (const rule of policy.sockets) {
      this.createCanary(dirname(this.getGrantPath(rule)), 'directory');
      if (!tryLstat(this.getGrantPath(rule))) await servers.listenUnix(this.getGrantPath(rule));
    }
    for (const rule of [...policy.read, ...policy.write]) {
      const isFile = tryLstat(resolveGrantPath(this.hostPlan, rule))?.isDirectory() === false;
      this.createCanary(this.getGrantPath(rule), isFile ? 'file' : 'directory');
    }

    const rebasedPolicy: Policy = {
      ...{ ...policy, network, registries: false, toolchains: false },
      read: this.#rebaseGrants(policy.read),
      write: this.#rebaseGrants(policy.write),
      sockets: this.#rebaseGrants(policy.sockets),
      hide: this.#rebasePatterns(policy.hide),
      hideUncommitted: this.#rebasePatterns(policy.hideUncommitted),
      protect: this.#rebasePatterns(policy.protect),
    };
    const plan = resolvePlan(
      { policy: {}, workspace: directory, searchPath: '/usr/bin:/bin', workspaceRoots: [this.root] },
      { ...host, account: { ...account, home, registeredHome: home } },
      new FsDependencyTracker(),
      () => ({ policy: rebasedPolicy, files: [], extendsChain: [] }),
    );
    const outsideGrant = plan.grants.find(({ path, source }) => source !== 'system' && !isWithin(path, this.root));
    if (outsideGrant) throw new Error(`the replica would grant ${outsideGrant.path}, which is outside ${this.root}`);
    return plan;
  }

  #rewriteRule(rule: Rule, value: string): Rule {
    const rebasedRule = { ...rule, value };
    this.#originalRules.set(rebasedRule, rule);
    return rebasedRule;
  }

  #rebaseGrants(rules: readonly Rule[]): Rule[] {
    return rules.map((rule) => this.#rewriteRule(rule, this.getGrantPath(rule)));
  }

  /** A leading slash can also mean the workspace root, so both the original and the rebased rule are returned. */
  #rebasePatterns(rules: readonly Rule[]): Rule[] {
    return rules.flatMap((rule) => {
      const value = rule.value.replace(/^!?(?=\/)/, (sign) => sign + escape(this.root));
      return value === rule.value ? [rule] : [rule, this.#rewriteRule(rule, value)];
    });
  }
}
