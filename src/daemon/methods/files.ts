import { isUtf8 } from 'node:buffer';
import { randomUUID } from 'node:crypto';
import { decodeData } from '../../common/protocol/base64.ts';
import { Refusal } from '../../common/protocol/refusal.ts';
import { quoteText } from '../../common/protocol/validation.ts';
import type { PersistentSandbox } from '../../jobs/persistent/persistent-sandbox.ts';
import type { EntryOrigin } from '../../workspace/history/operation.ts';
import {
  createOrigin,
  type MethodGroup,
  type OpenUpload,
  withSandbox,
  type RequestContext,
} from '../request-context.ts';

const MAX_UPLOADS = 64;

type FileOperation<T> = (persistentSandbox: PersistentSandbox) => Promise<T>;

const withFiles = <T>(context: RequestContext, sandbox: string, operation: FileOperation<T>): Promise<T> =>
  withSandbox(context, sandbox, (instance) => instance.withCheckedRules(() => operation(instance)));

const createFileOrigin = (context: RequestContext, sandbox: string, description: string): EntryOrigin =>
  createOrigin(context, { kind: 'files', sandbox, getDescription: () => description });

const startUpload = (context: RequestContext, { files, options }: PersistentSandbox, path: string, mode?: number) =>
  files.upload(path, mode, createFileOrigin(context, options.id, `write ${path}`));

/** Appends the audit record first, and aborts the upload if that fails. */
async function commitUpload(context: RequestContext, openUpload: OpenUpload, data?: string): Promise<void> {
  const { persistentSandbox, upload } = openUpload;
  try {
    const { auditScope } = context.services.registrations.getEntry(persistentSandbox);
    auditScope.append({ type: 'file.write', path: upload.path, bytes: upload.byteCount, content: { data } });
  } catch (error) {
    await upload.abort();
    throw error;
  }
  await upload.commit();
}

function getUpload({ uploads }: RequestContext, transfer: string): OpenUpload {
  const openUpload = uploads.get(transfer);
  if (openUpload) return openUpload;
  throw new Refusal('NOT_FOUND', `No upload ${quoteText(transfer)} is open on this connection.`);
}

function endUpload(context: RequestContext, transfer: string, action: 'commit' | 'abort'): Promise<void> {
  const openUpload = getUpload(context, transfer);
  const { persistentSandbox, upload } = openUpload;
  context.uploads.delete(transfer);
  const finishUpload = () => (action === 'commit' ? commitUpload(context, openUpload) : upload.abort());
  return persistentSandbox.trackRequest(finishUpload).finally(() => persistentSandbox.uploads.delete(upload));
}

export const fileMethods: MethodGroup<'files'> = {
  async 'files.read'(context, { sandbox, path, offset, length, encoding }) {
    const { data, size } = await withFiles(context, sandbox, ({ files }) => files.read(path, offset, length));
    if (encoding !== 'utf8' || isUtf8(data)) return { data: data.toString(encoding), size };
    throw new Refusal('INVALID_REQUEST', `The data in ${quoteText(path)} is not valid UTF-8. Use encoding: "base64".`);
  },
  'files.write': (context, { sandbox, path, data, mode, encoding }) =>
    withFiles(context, sandbox, async (persistentSandbox) => {
      const bytes = decodeData(data, encoding);
      const upload = await startUpload(context, persistentSandbox, path, mode);
      await upload.write(bytes);
      await commitUpload(context, { persistentSandbox, upload }, isUtf8(bytes) ? bytes.toString() : undefined);
    }),
  'files.list': (context, { sandbox, path }) =>
    withFiles(context, sandbox, async ({ files }) => ({ entries: await files.list(path) })),
  'files.stat': (context, { sandbox, path }) => withFiles(context, sandbox, ({ files }) => files.stat(path)),
  'files.remove': (context, { sandbox, path, recursive = false }) =>
    withFiles(context, sandbox, (persistentSandbox) => {
      context.services.registrations.getEntry(persistentSandbox).auditScope.append({ type: 'file.remove', path });
      return persistentSandbox.files.remove(path, recursive, createFileOrigin(context, sandbox, `remove ${path}`));
    }),
  'files.download': (context, { sandbox, path }, id) =>
    withFiles(context, sandbox, async ({ files }) => {
      const { connection } = context;
      const sendChunk = (chunk: Buffer) => connection.notify('files.data', { id, data: chunk.toString('base64') });
      return { size: await files.download(path, sendChunk, connection.closeSignal) };
    }),
  'files.upload': (context, { sandbox, path, mode }) =>
    withFiles(context, sandbox, async (persistentSandbox) => {
      const upload = await startUpload(context, persistentSandbox, path, mode);
      // Checked after the await, since requests can be pipelined.
      if (context.uploads.size >= MAX_UPLOADS) {
        await upload.abort();
        throw new Refusal('BUSY', `The connection has reached the limit of ${MAX_UPLOADS} open uploads.`);
      }
      const transfer = randomUUID();
      if (context.connection.closeSignal.aborted) await upload.abort();
      else persistentSandbox.uploads.add(upload);
      context.uploads.set(transfer, { upload, persistentSandbox });
      return { transfer };
    }),
  'files.upload.write'(context, { transfer, data }) {
    const { persistentSandbox, upload } = getUpload(context, transfer);
    return persistentSandbox.trackRequest(() => upload.write(decodeData(data, 'base64')));
  },
  'files.upload.commit': (context, { transfer }) => endUpload(context, transfer, 'commit'),
  'files.upload.abort': (context, { transfer }) => endUpload(context, transfer, 'abort'),
};
