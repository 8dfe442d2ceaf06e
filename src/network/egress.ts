import type { NetworkSetup } from '../policy/network/network-setup.ts';
import { type NetworkPlan, NetworkRules } from '../policy/network/rules.ts';
import type { NetworkConfig } from '../policy/network/schema.ts';
import { getSecretPlaceholder, type Secret } from '../policy/secrets/grants.ts';
import { ConnectionForwarder } from './connection-forwarder.ts';
import { ConnectionTracker, type GatewayCallbacks } from './connection-tracker.ts';
import type { Gateway } from './gateway.ts';
import { SecretBindings } from './http/secret-injector.ts';
import type { NetworkNamespace } from './listeners/netlink.ts';
import { type ListenerProvider, ProxiedListener } from './listeners/proxied-listener.ts';
import { type LocalNames, TransparentListener } from './listeners/transparent-listener.ts';
import type { CertificateAuthority } from './tls/certificate-authority.ts';
import { TrustStore } from './tls/trust-store.ts';
import { lookUpAddresses, Upstream } from './upstream.ts';

export interface GatewayOptions extends GatewayCallbacks, LocalNames {
  readonly plan: NetworkPlan;
  readonly secrets: readonly Secret[];
  /** With a NetworkNamespace the gateway is transparent. With a ListenerProvider it is a proxy. */
  readonly transport: NetworkNamespace | ListenerProvider;
}

/** Default timeout for flushing data that a job sent before it exited. */
const DEFAULT_DRAIN_TIMEOUT_MS = 30_000;

/** The state that all of a daemon's gateways share. It has no sockets, so it needs no cleanup. */
export class Egress {
  readonly #trustStore: TrustStore;
  readonly #upstream: Upstream;
  readonly #trustSetups = new Map<boolean, Promise<NetworkSetup>>();
  #authorityPromise: Promise<CertificateAuthority> | undefined;

  private constructor(trustStore: TrustStore, upstream: Upstream) {
    this.#trustStore = trustStore;
    this.#upstream = upstream;
  }

  /** `env` is the daemon's environment. Throws Refusal for an unusable CA file or proxy URL. */
  static async create(config: NetworkConfig, env: NodeJS.ProcessEnv, resolver = lookUpAddresses): Promise<Egress> {
    const trustStore = await TrustStore.load(config.caFiles, env);
    return new Egress(trustStore, new Upstream(config, env, resolver, trustStore));
  }

  /** Returns the sandbox's variables and files. `env` contains revealed secrets, so pass it only to the job. */
  async prepareSandbox(plan: Pick<NetworkPlan, 'allow'>, secrets: readonly Secret[]): Promise<NetworkSetup> {
    const needsAuthority = secrets.some(({ reveal }) => !reveal);
    const { env, files } = plan.allow.length > 0 ? await this.#getTrustSetup(needsAuthority) : { env: {}, files: [] };
    const secretVariables = secrets.map(
      ({ name, value, reveal }) => [name, reveal ? value : getSecretPlaceholder(name)] as const,
    );
    return { env: { ...env, ...Object.fromEntries(secretVariables) }, files };
  }

  async openGateway(options: GatewayOptions): Promise<Gateway> {
    const { plan, secrets, transport } = options;
    const tracker = new ConnectionTracker(plan.limits, options);
    const forwarder = new ConnectionForwarder({
      rules: new NetworkRules(plan),
      secretBindings: new SecretBindings(secrets),
      tracker,
      upstream: this.#upstream,
      loadAuthority: () => this.#loadAuthority(),
    });
    const listener =
      'createSocket' in transport
        ? new TransparentListener(transport, forwarder, options)
        : new ProxiedListener(transport, forwarder);
    const closeGateway = (drainTimeoutMs = DEFAULT_DRAIN_TIMEOUT_MS): void =>
      void listener.close().then(() => tracker.close(drainTimeoutMs));
    const env = await listener.open().catch((error: unknown) => {
      closeGateway();
      throw error;
    });
    return {
      env,
      usage: tracker.usage,
      observeConnect: (address, port) => listener.observeConnect(address, port),
      resetReportedDenials: () => tracker.resetReportedDenials(),
      close: closeGateway,
    };
  }

  #loadAuthority(): Promise<CertificateAuthority> {
    return (this.#authorityPromise ??= import('./tls/certificate-authority.ts').then(({ CertificateAuthority }) =>
      CertificateAuthority.create(),
    ));
  }

  #getTrustSetup(includesAuthority: boolean): Promise<NetworkSetup> {
    return this.#trustSetups.getOrInsertComputed(includesAuthority, async () =>
      this.#trustStore.createNetworkSetup(includesAuthority ? (await this.#loadAuthority()).certificate : undefined),
    );
  }
}
