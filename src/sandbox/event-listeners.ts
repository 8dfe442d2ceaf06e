import type { Denial } from '../common/protocol/results.ts';
import type { GatewayEvent } from '../network/connection-tracker.ts';
import type { Observation } from '../workspace/rules/observation.ts';
import type { Job } from './job.ts';

/** Receives a job's denials, network events and notices. */
export interface SandboxEventListener {
  /** The run id, if the listener is a run. */
  readonly id?: string;
  /** Whether denials may reveal which host files exist outside the sandbox's grants. */
  readonly canInspectHost?: boolean;
  readonly denialCollector?: { recordObservation(observation: Observation): void } | undefined;
  /** Receives the broker's records when the command has failed. */
  readonly failureDiagnosis?:
    { addRecord(operation: string, text: string): void; addOmittedEntry(directory: string): void } | undefined;
  readonly homeChanges?: { recordChange(operation: string, path: string, isDirectory: boolean): void } | undefined;
  reportDenial(denial: Denial): void;
  handleNetworkEvent(event: GatewayEvent): void;
  addNotice?(text: string): void;
}

/** Routes one sandbox's events to the listeners of its jobs. */
export class SandboxEventListeners {
  /** Receives the events that belong to no running command, such as a background process's connections. */
  defaultListener: SandboxEventListener | undefined;
  readonly listenersByJob = new Map<Job, SandboxEventListener>();

  getListener(job: Job): SandboxEventListener | undefined {
    return this.listenersByJob.get(job) ?? this.defaultListener;
  }

  /** Call when the job's run ends. Events of its background processes then go to `defaultListener`, if there is one. */
  detachListener(job: Job, listener: SandboxEventListener): void {
    if (this.defaultListener && this.listenersByJob.get(job) === listener) this.listenersByJob.delete(job);
  }

  broadcastNotice(text: string): void {
    for (const listener of this.listenersByJob.values()) listener.addNotice?.(text);
  }

  /** A packet does not identify the command that sent it, so every active listener receives `denial`. */
  broadcastNetworkDenial(denial: Denial): void {
    for (const listener of this.#getActiveListeners()) listener.reportDenial(denial);
  }

  dispatchNetworkEvent(event: GatewayEvent): void {
    this.#getActiveListeners().at(-1)?.handleNetworkEvent(event);
  }

  #getActiveListeners(): SandboxEventListener[] {
    const listeners = [...new Set(this.listenersByJob.values())];
    return listeners.length === 0 && this.defaultListener ? [this.defaultListener] : listeners;
  }
}
