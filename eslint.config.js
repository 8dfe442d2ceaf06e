import js from '@eslint/js';
import { defineConfig } from 'eslint/config';
import globals from 'globals';
import ts from 'typescript-eslint';

const spawning = {
  paths: ['node:child_process', 'execa'].map((name) => ({
    name,
    message: 'Only the modules listed in eslint.config.js may start a process.',
  })),
  patterns: [
    { group: ['**/src/os/ffi/spawn.ts'], message: 'Only the modules listed in eslint.config.js may start a process.' },
  ],
};

/** The only modules that start a process on the host. None of them starts a job: the launcher does. */
const maySpawn = [
  'src/sandbox/launcher/launch.ts',
  'src/client/autostart.ts',
  'src/apps/testing/reaper.ts',
  'src/apps/testing/test-daemon.ts',
];

export default defineConfig(
  { ignores: ['dist', 'test/integration/package/consumer.ts', '.tap', '.toolchain'] },
  js.configs.recommended,
  { languageOptions: { globals: globals.node } },
  {
    files: ['**/*.ts'],
    extends: [ts.configs.strictTypeChecked],
    languageOptions: { parserOptions: { projectService: true } },
    rules: {
      'no-restricted-imports': ['error', spawning],
      'no-restricted-syntax': [
        'error',
        { selector: 'Program > VariableDeclaration[kind!="const"]', message: 'No module-level mutable state.' },
      ],
      '@typescript-eslint/no-unused-vars': ['error', { ignoreUsingDeclarations: true }],
      '@typescript-eslint/restrict-template-expressions': ['error', { allowNumber: true }],
      '@typescript-eslint/no-confusing-void-expression': ['error', { ignoreArrowShorthand: true }],
    },
  },
  { files: maySpawn, rules: { 'no-restricted-imports': 'off' } },
);
