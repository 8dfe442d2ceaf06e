import { randomUUID } from 'node:crypto';
import { createReadStream, createWriteStream, existsSync, realpathSync, statSync } from 'node:fs';
import { rename, rm } from 'node:fs/promises';
import { basename, dirname, join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import type { FileInfo } from '../../../common/protocol/results.ts';
import { createUsageError, parseFileMode, parseUnsignedInteger } from '../arguments.ts';
import { addJsonCommand, type CliCommand, type JsonFlag } from '../command.ts';
import { printResult, createOutputFilter, printJson, formatTable, writeOutput } from '../output.ts';
import { withProgress, formatMegabytes } from '../progress.ts';
import { attachSandbox, callDaemon } from '../requests.ts';

type ModeFlags = JsonFlag & { mode?: number };
type RangeFlags = JsonFlag & { offset?: number; length?: number };

const formatMode = (mode: number): string => (mode & 0o7777).toString(8).padStart(3, '0');

const describeFiles = ({ entries }: { entries: FileInfo[] }): string[] =>
  formatTable(entries.map(({ type, mode, size, modified, name }) => [type, formatMode(mode), size, modified, name]));

const describeFile = (info: FileInfo): string[] => describeFiles({ entries: [info] });

async function printFile(id: string, path: string, { json, offset, length }: RangeFlags): Promise<void> {
  const { files } = await attachSandbox(id);
  const filterOutput = createOutputFilter('stdout');
  if (!json && (offset ?? length) === undefined) {
    for await (const chunk of files.download(path)) await writeOutput('stdout', filterOutput(chunk as Buffer));
    return;
  }
  const bytes = await files.read(path, { offset, length });
  if (json) await printJson({ data: bytes.toString('base64'), encoding: 'base64' });
  else await writeOutput('stdout', filterOutput(bytes));
}

/** Writes a temporary file and renames it, because `localPath` may be the file that is being downloaded. */
async function downloadFile(id: string, path: string, localPath: string, flags: JsonFlag): Promise<void> {
  const isDirectory = statSync(localPath, { throwIfNoEntry: false })?.isDirectory();
  const destination = isDirectory ? join(localPath, basename(path)) : localPath;
  const existingStats = statSync(destination, { throwIfNoEntry: false });
  if (existingStats && !existingStats.isFile())
    throw createUsageError(`${destination} is not a regular file. Use "cordon sandbox cat".`);
  const target = existingStats ? realpathSync(destination) : destination;
  if (!existsSync(dirname(target))) throw createUsageError(`the directory ${dirname(target)} does not exist`);
  const tempPath = join(dirname(target), `.cordon-${randomUUID()}`);
  const { files } = await attachSandbox(id);
  try {
    const file = createWriteStream(tempPath, { flags: 'wx', mode: existingStats && existingStats.mode & 0o777 });
    await withProgress(() => `downloaded ${formatMegabytes(file.bytesWritten)}`, pipeline(files.download(path), file));
    await rename(tempPath, target);
    await printResult(flags, { path: destination, size: file.bytesWritten });
  } finally {
    await rm(tempPath, { force: true });
  }
}

async function uploadFile(id: string, localPath: string, path: string | undefined, flags: ModeFlags): Promise<void> {
  const stats = statSync(localPath, { throwIfNoEntry: false });
  if (!stats) throw createUsageError(`the file ${localPath} does not exist`);
  if (stats.isDirectory())
    throw createUsageError(`${localPath} is a directory. Upload an archive, and extract it in the sandbox`);
  const { files } = await attachSandbox(id);
  const file = createReadStream(localPath, { highWaterMark: 2 ** 20 });
  const uploadPromise = files.upload(path ?? basename(localPath), file, { mode: flags.mode ?? stats.mode & 0o777 });
  const getLabel = (): string => `uploaded ${formatMegabytes(file.bytesRead)} of ${formatMegabytes(stats.size)}`;
  await withProgress(getLabel, uploadPromise);
  await printResult(flags, {});
}

export function defineFileCommands(parent: CliCommand): void {
  addJsonCommand(parent, 'ls <id> [path]', 'list a directory')
    .addExamples('cordon sandbox ls $id src')
    .setResultAction((sandbox: string, path?: string) => callDaemon('files.list', { sandbox, path }), describeFiles);

  addJsonCommand(parent, 'stat <id> <path>', 'describe a file')
    .addExamples('cordon sandbox stat $id package.json')
    .setResultAction((sandbox: string, path: string) => callDaemon('files.stat', { sandbox, path }), describeFile);

  addJsonCommand(parent, 'cat <id> <path>', 'print a file')
    .addExamples('cordon sandbox cat $id /tmp/build.log')
    .option('--offset <bytes>', 'the byte offset to start at', parseUnsignedInteger)
    .option('--length <bytes>', 'the number of bytes to print', parseUnsignedInteger)
    .action(printFile);

  addJsonCommand(parent, 'write <id> <path>', 'write standard input to a file, atomically')
    .addExamples('cordon sandbox write $id run.sh --mode 755 < run.sh')
    .option('--mode <octal>', 'the file mode', parseFileMode)
    .action(async (id: string, path: string, flags: ModeFlags) => {
      await (await attachSandbox(id)).files.upload(path, process.stdin, flags);
      await printResult(flags, {});
    });

  addJsonCommand(parent, 'rm <id> <path>', 'remove a file')
    .addExamples('cordon sandbox rm $id -r build')
    .option('-r, --recursive', 'remove a directory and its contents')
    .setResultAction((sandbox: string, path: string, { recursive }: { recursive?: boolean }) =>
      callDaemon('files.remove', { sandbox, path, recursive }),
    );

  addJsonCommand(parent, 'upload <id> <local> [path]', 'copy a host file into the sandbox')
    .addExamples('cordon sandbox upload $id data.csv /tmp/data.csv')
    .option('--mode <octal>', "the file mode (default: the local file's mode)", parseFileMode)
    .action(uploadFile);

  addJsonCommand(parent, 'download <id> <path> <local>', 'copy a sandbox file to the host')
    .addExamples('cordon sandbox download $id /tmp/report.pdf .')
    .action(downloadFile);
}
