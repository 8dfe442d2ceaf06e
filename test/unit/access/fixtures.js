import { z } from 'zod';
import { identifyPrincipal } from '../../../src/access/authorize.ts';
import { validateReferences } from '../../../src/access/reference-validation.ts';
import { admissionShape } from '../../../src/access/schema.ts';
import { Refusal } from '../../../src/common/protocol/refusal.ts';

const admissionSchema = z.strictObject(admissionShape).superRefine(validateReferences);

export const DAEMON_UID = 1000;
export const parseConfig = (config) => admissionSchema.parse(config);
export const getTokenPrincipal = (config, principal) =>
  identifyPrincipal(config, DAEMON_UID, { uid: DAEMON_UID, token: { principal } });
export const implicitOwner = identifyPrincipal(parseConfig({}), DAEMON_UID, { uid: DAEMON_UID });

export const formatIssues = (config) =>
  (admissionSchema.safeParse(config).error?.issues ?? [])
    .map(({ path, message }) => `${path.join('.')}: ${message}`)
    .join('\n');

/** An in-memory fake of the audit log. */
export class FakeRecorder {
  events = [];
  isUnwritable = false;

  append(event) {
    if (this.isUnwritable) throw new Refusal('AUDIT_UNAVAILABLE', 'the audit log is unwritable');
    this.appendOrBuffer(event);
  }

  appendOrBuffer(event) {
    this.events.push(event);
  }
}
