// Makes the CLI load source modules instead of bundles, so that a test double can replace them.
import { registerHooks } from 'node:module';

registerHooks({
  resolve: (specifier, context, nextResolve) =>
    nextResolve(specifier.replace(/\/dist\/bundles\/(.*)\.js$/, '/src/$1.ts'), context),
});
