// Generates dist/schemas from the zod schemas that the daemon uses for validation.
import { mkdir, writeFile } from 'node:fs/promises';
import { z } from 'zod';
import { schemasByMethod } from '../src/common/protocol/requests.ts';
import { PROTOCOL_VERSION } from '../src/common/protocol/wire.ts';
import { configSchema } from '../src/daemon/config/schema.ts';
import { policySchema } from '../src/policy/schema.ts';

function overrideSchema({ zodSchema: { def }, jsonSchema }) {
  // zod cannot infer a preprocessor's input type. Every preprocessor here accepts null for an empty section.
  if (def.type === 'pipe' && def.in.def.type === 'transform' && jsonSchema.type === 'object')
    jsonSchema.type = ['object', 'null'];
  // Omits a computed default, whose value depends on the build machine.
  if (def.type === 'default' && def.innerType.def.type === 'pipe') delete jsonSchema.default;
  // `pattern` is equivalent, and validators reject unknown formats.
  if (jsonSchema.pattern) delete jsonSchema.format;
}

const requestSchemas = Object.entries(schemasByMethod).map(([method, params]) =>
  z
    .object({
      jsonrpc: z.literal('2.0'),
      id: z.union([z.string(), z.number()]).optional(),
      method: z.literal(method),
      params: params.safeParse({}).success ? params.nullish() : params,
    })
    .meta({ title: method }),
);

const SCHEMAS_BY_NAME = {
  policy: policySchema.meta({ title: 'A Cordon policy' }),
  config: configSchema.meta({ title: "The Cordon daemon's configuration" }),
  protocol: z
    .discriminatedUnion('method', requestSchemas)
    .meta({ title: `A request in Cordon protocol ${PROTOCOL_VERSION}` }),
};

await mkdir('dist/schemas', { recursive: true });
for (const [name, schema] of Object.entries(SCHEMAS_BY_NAME)) {
  // Draft 7 has the widest editor support.
  const json = z.toJSONSchema(schema, {
    target: 'draft-7',
    io: 'input',
    unrepresentable: 'any',
    override: overrideSchema,
  });
  await writeFile(`dist/schemas/${name}.json`, `${JSON.stringify(json, undefined, 2)}\n`);
}
