import { randomBytes } from 'node:crypto';
import type { AuditEvent, AuditContext, Recorder } from '../audit/events.ts';
import { toEscapedJson } from '../common/escape.ts';
import type { PendingApproval } from '../common/protocol/access.ts';
import { formatDuration, formatSize } from '../common/protocol/quantities.ts';
import { Refusal } from '../common/protocol/refusal.ts';
import type { Request } from '../common/protocol/requests.ts';
import { quoteText } from '../common/protocol/validation.ts';
import { formatSubject, type ApprovalSubject } from './approval-subject.ts';
import { isApprover, type Principal } from './authorize.ts';
import { computeFingerprint } from './fingerprint.ts';

const MAX_PENDING_PER_PRINCIPAL = 32;
const MAX_SUBJECT_BYTES = 256 * 2 ** 10;

export interface ApprovalActor {
  readonly principal: Principal;
  /** An opaque value that identifies the connection. */
  readonly connection: unknown;
}

export interface ApprovalRequest {
  readonly subject: ApprovalSubject;
  readonly reasons: readonly string[];
  readonly timeoutMs: number;
  readonly signal?: AbortSignal | undefined;
  /** Fields added to the audit records. */
  readonly context?: AuditContext;
}

export interface ApprovalGrant {
  readonly approval: string;
  /** Call immediately before the job starts. Throws if `subject` is not the approved one, or on a second call. */
  redeem(subject: ApprovalSubject): void;
}

type ApprovalOutcome = Pick<Extract<AuditEvent, { type: 'approval.end' }>, 'outcome' | 'approver' | 'message'>;

interface PendingEntry {
  readonly info: PendingApproval;
  readonly connection: unknown;
  completeRequest(result: ApprovalOutcome, refusal?: unknown): void;
}

const createApprovalDeniedError = (approval: string, message: string): Refusal =>
  new Refusal('APPROVAL_DENIED', message, { approval });

function createGrant({ approval, principal, fingerprint }: PendingApproval): ApprovalGrant {
  let isRedeemed = false;
  return {
    approval,
    redeem(subject) {
      if (isRedeemed) throw createApprovalDeniedError(approval, `Approval ${approval} has already been redeemed.`);
      isRedeemed = true;
      if (computeFingerprint({ principal, subject }) === fingerprint) return;
      const message = `The request or its policy changed after approval ${approval} was requested. Send it again.`;
      throw createApprovalDeniedError(approval, message);
    },
  };
}

/** The pending approval requests. A request is withdrawn when its connection closes, so none is persisted. */
export class Approvals {
  readonly #recorder: Recorder;
  readonly #entries = new Map<string, PendingEntry>();

  constructor(recorder: Recorder) {
    this.#recorder = recorder;
  }

  /** Rejects with APPROVAL_DENIED on denial or timeout, and with the signal's reason on abort. */
  async requestApproval({ principal, connection }: ApprovalActor, request: ApprovalRequest): Promise<ApprovalGrant> {
    const { subject, reasons, timeoutMs, signal, context } = request;
    signal?.throwIfAborted();
    const info = this.#createPendingApproval(principal.name, request);
    const { approval, fingerprint } = info;
    const { policyHash, manifestHash } = subject;
    const eventFields = { ...context, principal: principal.name, policyHash, manifestHash, approval, fingerprint };
    this.#recorder.append({ type: 'approval.request', ...eventFields, reasons, content: { request: subject.request } });

    const { promise, resolve, reject } = Promise.withResolvers<ApprovalGrant>();
    const completeRequest: PendingEntry['completeRequest'] = (result, refusal) => {
      const isApproved = result.outcome === 'approved';
      // If an approval cannot be recorded, `append` throws and the request stays pending.
      this.#recorder[isApproved ? 'append' : 'appendOrBuffer']({ type: 'approval.end', ...eventFields, ...result });
      this.#entries.delete(approval);
      clearTimeout(timer);
      signal?.removeEventListener('abort', withdrawRequest);
      if (isApproved) resolve(createGrant(info));
      else reject(refusal);
    };
    const withdrawRequest = (): void => completeRequest({ outcome: 'withdrawn' }, signal?.reason);
    const timer = setTimeout(() => {
      const message = `The approval request timed out after ${formatDuration(timeoutMs)}. Approval is needed: ${reasons.join('; ')}.`;
      completeRequest({ outcome: 'expired' }, createApprovalDeniedError(approval, message));
    }, timeoutMs);
    signal?.addEventListener('abort', withdrawRequest);
    this.#entries.set(approval, { info, connection, completeRequest });
    return promise;
  }

  /** Returns all pending requests for an approver, otherwise those of `viewer`. Oldest first. */
  listPending(viewer: Principal): PendingApproval[] {
    const pendingApprovals = Array.from(this.#entries.values(), ({ info }) => info);
    return pendingApprovals.filter(({ principal }) => isApprover(viewer) || principal === viewer.name);
  }

  submitDecision({ principal, connection }: ApprovalActor, decision: Request<'approvals.decide'>): void {
    const { approval, approve, fingerprint, message } = decision;
    if (!isApprover(principal)) throw new Refusal('FORBIDDEN', `"${principal.name}" is not an approver.`);
    const pendingEntry = this.#entries.get(approval);
    if (!pendingEntry) {
      const cause = 'it is unknown, decided or expired';
      throw new Refusal('NOT_FOUND', `Approval ${quoteText(approval)} is not pending: ${cause}.`);
    }
    if (fingerprint !== undefined && fingerprint !== pendingEntry.info.fingerprint) {
      throw new Refusal('FORBIDDEN', `The fingerprint ${quoteText(fingerprint)} does not match approval ${approval}.`);
    }
    const approver = principal.name;
    if (!approve) {
      const reason = message ? `: ${toEscapedJson(message.slice(0, 1000))}` : '.';
      const refusal = createApprovalDeniedError(approval, `${approver} denied the request${reason}`);
      pendingEntry.completeRequest({ outcome: 'denied', approver, message }, refusal);
      return;
    }
    // Without configured principals every client is the same principal, so only the connection must differ.
    if (principal.implicit ? connection === pendingEntry.connection : approver === pendingEntry.info.principal) {
      throw new Refusal('FORBIDDEN', `Approval ${approval} cannot be granted by its requester.`);
    }
    pendingEntry.completeRequest({ outcome: 'approved', approver, message });
  }

  #createPendingApproval(principal: string, { subject, reasons, timeoutMs }: ApprovalRequest): PendingApproval {
    const pendingCount = [...this.#entries.values()].filter(({ info }) => info.principal === principal).length;
    if (pendingCount >= MAX_PENDING_PER_PRINCIPAL) {
      throw new Refusal('BUSY', `"${principal}" is at its limit of ${pendingCount} pending approvals.`);
    }
    const [byteCount, limit] = [Buffer.byteLength(JSON.stringify(subject)), formatSize(MAX_SUBJECT_BYTES)];
    if (byteCount > MAX_SUBJECT_BYTES)
      throw new Refusal('TOO_LARGE', `The request has ${byteCount} bytes; the limit for an approval is ${limit}.`);
    return {
      approval: randomBytes(6).toString('hex'),
      principal,
      fingerprint: computeFingerprint({ principal, subject }),
      reasons,
      text: formatSubject(principal, reasons, subject),
      expires: new Date(Date.now() + timeoutMs).toISOString(),
    };
  }
}
