import t from 'tap';
import { startDaemon } from '../../support/daemon.js';
import {
  openConnection,
  startBlockedJob,
  expectRefusal,
  startHttpServer,
  writeConfig,
  writePolicies,
} from '../../support/daemon-fixtures.js';
import { startBrowser, startConsole } from './fixtures.js';

const UNSAFE_TEXT = '<img src=x onerror=alert(1)><script>alert(2)</script>\x1b[2J\u202epayload';
const ESCAPED_TEXT = '<img src=x onerror=alert(1)><script>alert(2)</script>\\u001b[2J\\u202epayload';

const [daemon, browser] = await Promise.all([startDaemon(t), startBrowser(t)]);
writePolicies(daemon, { restricted: { network: { allow: ['api.example.com'] } }, invalid: { unknownKey: 1 } });
writeConfig(daemon, { approvals: { policies: ['restricted'] }, budgets: { nightly: { runs: 4 } } });
await daemon.call('reload');
const server = await startConsole(t, daemon);
const context = await browser.newContext();
context.setDefaultTimeout(60_000);
const page = await context.newPage();
const pageErrors = [];
page
  .on('pageerror', (error) => pageErrors.push(error.message))
  .on('dialog', (dialog) => pageErrors.push(dialog.message()));
page.on('console', (message) => /Content Security|Trusted/.test(message.text()) && pageErrors.push(message.text()));

/** Waits for an element that matches `selector` and contains `hasText`, and returns its text. */
const waitForText = (selector, hasText) => page.locator(selector, { hasText }).first().textContent();
async function openView(title) {
  await page.getByRole('navigation', { name: 'Views' }).getByRole('link', { name: title }).click();
  await waitForText('h1', title);
}

await t.test(
  'a login link signs in one browser, and stores no data that a page on another port can read',
  async (t) => {
    await page.goto(server.url);
    t.ok(await waitForText('.empty', 'No jobs yet'));
    t.notMatch(page.url(), /token/);
    t.same(await context.cookies(), []);
    const otherPortPage = await context.newPage();
    await otherPortPage.goto(`http://${(await startHttpServer(t)).host}/`);
    t.equal(await otherPortPage.evaluate('localStorage.length + sessionStorage.length'), 0);
    await otherPortPage.close();
    const otherContextPage = await browser.newPage();
    await otherContextPage.goto(server.url);
    t.ok(await otherContextPage.getByText('This page needs a new link').textContent());
    await otherContextPage.close();
  },
);

await t.test('the Jobs view streams output, and renders markup and control characters as text', async (t) => {
  const { resultPromise, release } = await startBlockedJob(daemon.client, {
    argv: ['sh', '-c', 'cat; touch /usr/denied', UNSAFE_TEXT],
  });
  await daemon.call('run.stdin', { id: resultPromise.id, data: `${UNSAFE_TEXT}\n` });
  t.equal(await waitForText('.output', 'payload'), `${ESCAPED_TEXT}\n`);
  t.match(await waitForText('.row', 'running'), ESCAPED_TEXT);
  await release();
  t.match(await waitForText('.row', 'exit 1'), '1 denied');
  t.equal(await page.locator('main img, main script').count(), 0);
  await page.reload();
  t.match(await waitForText('.output', 'payload'), ESCAPED_TEXT, 'the output is restored after a reload');
  t.match(await waitForText('.note', 'denied'), '/usr/denied');
});

await t.test('keyboard shortcuts select jobs, focus the filter and switch views', async (t) => {
  await daemon.run({ code: '6 * 7', task: 'nightly' });
  t.match(await waitForText('.summary', 'value 42'), '6 * 7');
  await page.keyboard.press('j');
  t.ok(await waitForText('.summary', 'touch'));
  await page.keyboard.press('/');
  await page.keyboard.type('6 *');
  t.equal(await page.locator('.row').count(), 1);
  await page.keyboard.press('Escape');
  await page.keyboard.press('6');
  t.match(await waitForText('.card', 'nightly'), '1 of 4');
});

await t.test('Approve runs a request, Reject refuses it, and a double click decides only one', async (t) => {
  await openView('Approvals');
  t.ok(await waitForText('.empty', 'No pending approvals'));
  const agent = await openConnection(t, daemon);
  const firstRunPromise = agent.run({ policy: 'restricted', argv: ['echo', 'first'] });
  await waitForText('.card', 'first');
  const refusalPromise = expectRefusal(agent.run({ policy: 'restricted', argv: ['echo', UNSAFE_TEXT] }));
  t.match(await waitForText('.card', 'payload'), ESCAPED_TEXT);
  t.match(await page.title(), '(2)');
  await page.getByRole('button', { name: 'Approve' }).first().dblclick({ delay: 100 });
  t.equal((await firstRunPromise).stdout, 'first\n');
  const card = page.locator('.card', { hasText: 'payload' });
  await card.getByRole('textbox').fill('wrong branch');
  await card.getByRole('button', { name: 'Reject' }).press('Enter');
  t.match(await refusalPromise, { code: 'APPROVAL_DENIED', message: /wrong branch/ });
});

await t.test("a job's detail lists the paths that it changed, also after a reload", async (t) => {
  await openView('Jobs');
  await page.reload();
  await daemon.run({ workspace: daemon.createWorkspace({ '<b>.txt': '' }), shell: 'rm ./*.txt' });
  await page.locator('.row', { hasText: 'rm ./*.txt' }).click();
  t.equal(await waitForText('.note', 'deleted'), 'deleted <b>.txt');
  await page.reload();
  t.equal(await waitForText('.note', 'deleted'), 'deleted <b>.txt');
});

await t.test('the Staged changes view shows the whole patch, or the patch of one file', async (t) => {
  const sandboxParams = await daemon.call('sandbox.open', {
    workspace: daemon.createWorkspace({ a: 'old\n' }),
    writes: 'staged',
  });
  await daemon.run({ ...sandboxParams, argv: ['sh', '-c', 'echo "$0" >a; echo other >"<b>.txt"', UNSAFE_TEXT] });
  await openView('Staged changes');
  t.equal(await waitForText('.line.added', 'payload'), `+${ESCAPED_TEXT}`);
  t.equal(await waitForText('.line.removed'), '-old');
  await page.getByRole('button', { name: '<b>.txt' }).click();
  await page.locator('.line.removed').waitFor({ state: 'detached' });
  t.equal(await waitForText('.line.added'), '+other');
});

await t.test('the Ledger view searches the audit log and verifies its hash chain', async (t) => {
  await openView('Ledger');
  await page.getByRole('searchbox').fill('WRONG BRANCH');
  await page.getByRole('combobox').selectOption('Approvals');
  await page.locator('.records[aria-busy=false]').waitFor();
  await page.locator('.row').click();
  t.match(JSON.parse(await waitForText('details > pre')), { type: 'approval.end', outcome: 'denied' });
  await page.getByRole('button', { name: 'Verify chain' }).click();
  t.match(await waitForText('.verification .note'), 'The hash chain is intact');
});

await t.test('the Policies view shows a compiled policy, and the error of an invalid one', async (t) => {
  await openView('Policies');
  await page.getByRole('link', { name: 'restricted' }).click();
  t.match(await waitForText('.detail', 'api.example.com'), /bwrap[^]*seccomp/);
  await page.getByRole('link', { name: 'invalid' }).click();
  t.match(await waitForText('[role=alert]'), 'unknownKey');
});

await t.test('the page reconnects after the daemon is killed, and reports that the console has stopped', async (t) => {
  await openView('Jobs');
  await startBlockedJob(daemon.client);
  await waitForText('.row', 'running');
  await daemon.stop('SIGKILL');
  t.ok(await waitForText('.notice', 'The daemon is not running'));
  await daemon.start();
  t.match(await waitForText('.row', 'interrupted'), 'cat');
  await daemon.run({ argv: ['echo', 'restarted'] });
  t.ok(await waitForText('.output', 'restarted'));
  t.same(await server.stopConsole(), [0, null]);
  t.ok(await waitForText('.notice', 'The console has stopped'));
  t.same(pageErrors, []);
});
