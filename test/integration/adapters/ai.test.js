import { generateText, isStepCount } from 'ai';
import { cordonTools } from 'cordon/ai';
import { testCordon } from 'cordon/testing';
import t from 'tap';
import { createAiModel } from './models.js';
import { assertTaskResults, assertFailsClosed, TASK_FILES, DENIED_COMMAND, RUN_COMMAND, SUM_SCRIPT } from './task.js';

const PNG_BASE64 = 'iVBORw0KGgo=';
const cordon = await testCordon(t, { files: { ...TASK_FILES, 'dot.png': Buffer.from(PNG_BASE64, 'base64') } });

t.test(
  'cordonTools under generateText writes and runs a file, and returns a denial, a refusal and an image',
  async (t) => {
    const { tools, close } = await cordonTools(cordon.options);
    t.teardown(close);
    const model = await createAiModel([
      ['write_file', { path: 'sum.sh', content: SUM_SCRIPT }],
      ['run_command', { command: RUN_COMMAND }],
      ['run_command', { command: DENIED_COMMAND }],
      ['run_command', { command: 'true', policy: 'packages' }],
      ['read_file', { path: 'dot.png' }],
    ]);
    const { text } = await generateText({ model, tools, prompt: 'Add', stopWhen: isStepCount(10) });
    const toolMessages = model.doGenerateCalls.at(-1).prompt.filter(({ role }) => role === 'tool');
    const [, runText, deniedText, refusal, image] = toolMessages.map(({ content }) => content[0].output);
    t.equal(text, 'done');
    assertTaskResults(t, cordon.workspace, runText.value, deniedText.value);
    t.match(refusal, { type: 'error-text', value: /unknown key "policy"/ });
    t.match(image.value[1], { type: 'file', mediaType: 'image/png', data: { data: PNG_BASE64 } });
  },
);

t.test("a timeout above the policy's limit is clamped", async (t) => {
  await using limitedAdapter = await cordonTools({ ...cordon.options, limits: { wallTime: '500ms' } });
  const { run_command, run_code } = limitedAdapter.tools;
  t.equal((await run_command.execute({ command: 'sleep 600', timeout: 3600 }, {})).data.outcome, 'wallTime');
  t.equal((await run_code.execute({ code: 'for (;;);', timeout: 3600 }, {})).data.outcome, 'wallTime');
});

t.test('cordonTools throws and runs nothing when the daemon is unreachable', (t) =>
  assertFailsClosed(t, cordon, cordonTools, ({ tools }, command) => tools.run_command.execute({ command }, {})),
);
