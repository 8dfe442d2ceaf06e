import t from 'tap';
import { createProgram, insertDefaultSubcommand } from '../../../src/apps/cli/program.ts';
import { createShell } from '../../support/shell.js';

const flattenCommands = (command) => [command, ...command.commands.flatMap(flattenCommands)];
const getCommandPath = (command) =>
  command.parent ? `${getCommandPath(command.parent)} ${command.name()}` : command.name();
const commands = flattenCommands(await createProgram());
const leafCommands = commands.filter((command) => command.commands.length === 0);

function getExamples(command) {
  let helpText = '';
  command.configureOutput({ writeOut: (text) => (helpText += text) }).outputHelp();
  return helpText.split('\nExamples:\n')[1]?.match(/\bcordon .*/g) ?? [];
}

/** Returns the arguments that a shell would pass, up to a redirection, a comment or the end of a substitution. */
function splitArguments(example) {
  const args = example.replace('$head', `1:${'0'.repeat(64)}`).match(/'[^']*'|"[^"]*"|[^\s)]+/g);
  const endIndex = args.findIndex((arg) => /^[<>|&#]/.test(arg));
  return args.slice(1, endIndex === -1 ? undefined : endIndex).map((arg) => arg.replace(/^(['"])(.*)\1$/, '$2'));
}

/** Returns the path of the command that `args` selects, or the parse error. The action does not run. */
async function resolveCommand(args) {
  const program = (await createProgram(args[0])).hook('preAction', (_, command) => Promise.reject(command));
  const rejection = await program.parseAsync(insertDefaultSubcommand(args), { from: 'user' }).catch((reason) => reason);
  return rejection instanceof Error ? rejection.message : getCommandPath(rejection);
}

t.test("every command's help has examples that parse, and one example invokes that command", async (t) => {
  t.ok(leafCommands.length > 50);
  for (const command of commands) {
    const paths = await Promise.all(getExamples(command).map((example) => resolveCommand(splitArguments(example))));
    const isEveryExampleValid = paths.every((path) => path.startsWith('cordon '));
    t.ok(
      isEveryExampleValid && paths.some((path) => path.startsWith(getCommandPath(command))),
      `${getCommandPath(command)}: ${paths.join(', ')}`,
    );
  }
});

t.test(
  'every command and option has a description, and every command except mcp and serve accepts --json',
  async (t) => {
    const findFailingCommands = (predicate) =>
      leafCommands.filter((command) => !predicate(command)).map(getCommandPath);
    t.same(
      findFailingCommands(
        (command) => command.description() && command.options.every(({ description }) => description),
      ),
      [],
    );
    t.same(
      findFailingCommands((command) => command.options.some(({ long }) => long === '--json')),
      ['cordon mcp', 'cordon serve'],
    );
  },
);

t.test('--help exits 0 without an error when the reader of stdout has exited', async (t) => {
  t.same(await createShell(t).runShell('exec 3> >(:); wait $!; cordon --help >&3'), {
    status: 0,
    stdout: '',
    stderr: '',
  });
});

t.test('a usage error exits 125 with its cause and a --help hint, or as JSON with --json', async (t) => {
  const { runShell } = createShell(t);
  t.same(await runShell('cordon approvals aprove 1'), {
    status: 125,
    stdout: '',
    stderr: "cordon: unknown command 'aprove'\n  (Did you mean approve?)\n  See: cordon approvals --help\n",
  });
  t.match(await runShell('cordon sandbox expose 1 70000'), {
    stderr: /1 to 65535\.\n {2}See: cordon sandbox expose --help/,
  });
  t.match(await runShell('cordon sandbox upload 1 .'), { status: 125, stderr: /is a directory/ });
  t.match(await runShell('cordon sandbox download 1 a none/a'), {
    status: 125,
    stderr: /directory none does not exist/,
  });
  const { status, stdout, stderr } = await runShell('cordon token revoke --json');
  t.match({ status, stderr, ...JSON.parse(stdout) }, { status: 125, stderr: /^$/, error: { code: 'INVALID_REQUEST' } });
});
